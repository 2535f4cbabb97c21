"""A PyTorch model with its checkpoint: what they declare, and their export."""

import contextlib
import copy
import logging
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from sircplus.arrays import Array
from sircplus.errors import UsageError, first_line
from sircplus.images.preprocessing import Preprocessing
from sircplus_calibration.data.class_list import names_in
from sircplus_calibration.sources.architectures import build, copied
from sircplus_calibration.sources.checkpoints import Checkpoint, read_checkpoint
from sircplus_calibration.sources.hugging_face import as_transformers_loads
from sircplus_calibration.sources.records import Records, numbers, unit_levels
from sircplus_calibration.sources.source import (
    TRAINING_CHOICES,
    Declared,
    Export,
    Observation,
    own_entries,
)
from sircplus_calibration.sources.weights import averaged_copy, level_buffers, load_weights


class TorchSource:
    """A `ModelSource` for a PyTorch module, with or without a checkpoint."""

    def __init__(
        self, model: object, checkpoint: Path | None = None, size: tuple[int, int] | None = None
    ) -> None:
        saved = read_checkpoint(checkpoint) if checkpoint else None
        self._records = saved.records if saved else Records(None)
        try:
            module, published, averaged, wrapper = self._built(model, saved, size)
        except UsageError:
            if size or not self._records.size:
                raise
            self._records.size = None  # a transformer's weights fit only the size of training
            module, published, averaged, wrapper = self._built(model, saved, size)
        self._config = dict(getattr(module, "pretrained_cfg", None) or {})
        self._names = names_in(getattr(getattr(module, "config", None), "id2label", None))
        self._modules = {False: module, True: module if averaged is None else averaged}
        self.module = _for_inference(module)

        declared = _with_real_channels(published, module)
        # Only a library's own weights are sure to go with the settings that it publishes.
        if not saved and isinstance(model, str) and re.fullmatch("(timm|torchvision):[^:]+", model):
            declared = replace(declared, certain=TRAINING_CHOICES)
        elif self._config.get("fixed_input_size"):
            declared = replace(declared, certain=frozenset({"size"}))
        if averaged is not None:
            declared = replace(declared, ema=False)
        # A module that normalizes its input applies the recorded mean and deviation itself.
        declared = self._records.over(declared, levels=not level_buffers(module.state_dict()))
        if wrapper:
            declared = replace(declared, levels_are_layers=True, **wrapper)
        self.declared = declared

    def _built(
        self, model: object, saved: Checkpoint | None, size: tuple[int, int] | None
    ) -> tuple[nn.Module, Declared, nn.Module | None, dict[str, Any] | None]:
        self.name, module, published = build(model, not saved, size or self._records.size)
        if saved and self.name.startswith("hf:"):
            saved = replace(saved, weights=as_transformers_loads(module, saved.weights))
        return module, published, *(_load(module, saved, self.name) if saved else (None, None))

    def class_entries(self, count: int) -> list[str] | None:
        for names in (self._records.classes, self._config.get("label_names")):
            if names and len(names) == count:
                return list(map(str, names))
        return own_entries(self._names, count)

    def switched(
        self, ema: bool | None, transform_input: bool | None, channels_last: bool | None = None
    ) -> Self:
        module: Any = copy.copy(self._modules[bool(ema)])  # shares the layers
        if transform_input is not None:
            module.transform_input = transform_input
        source = copy.copy(self)
        source.module = _for_inference(module)
        return source

    def modules(self) -> list[nn.Module]:
        """The model under each choice of `switched` that it has."""
        choices = (self.declared.ema, self.declared.transform_input)
        values = ((None,) if own is None else (own, not own) for own in choices)
        return [self.switched(*chosen).module for chosen in product(*values)]

    def observe(self, inputs: Array) -> Observation:
        moments: list[Array] = []

        def watch(layer: nn.BatchNorm2d, given: tuple[torch.Tensor, ...]) -> None:
            mean, variance = layer.running_mean, layer.running_var
            values = nn.functional.batch_norm(given[0], mean, variance, eps=layer.eps)
            both = [values.mean((0, 2, 3)), values.square().mean((0, 2, 3))]
            moments.append(torch.stack(both).numpy())

        with contextlib.ExitStack() as hooks:
            for layer in _late_batch_norms(self.module):
                hooks.enter_context(layer.register_forward_pre_hook(watch))
            outputs = self._run(inputs)
        return Observation(outputs, np.hstack(moments) if moments else None)

    def export(self, preprocessing: Preprocessing) -> Export:
        example = torch.zeros(2, preprocessing.channels, *preprocessing.size)
        try:
            self.module(example)
        except Exception as error:
            raise UsageError(
                f"{self.name} fails on input of shape {tuple(example.shape)}: {error} "
                "Check --input-size and --channels."
            ) from error
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        try:
            with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
                program: Any = torch.onnx.export(
                    self.module,
                    (example,),
                    dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
                    opset_version=18,
                    verbose=False,
                )
        except Exception as error:
            cause = first_line(error.__cause__ or error)
            raise UsageError(
                f"{self.name} cannot be exported to ONNX: {cause} Export it yourself, and pass the "
                ".onnx file as --model."
            ) from error
        return Export(program.model_proto, self._run)

    def _run(self, inputs: Array) -> Array:
        outputs: Array = self.module(torch.from_numpy(inputs)).numpy()
        return outputs


class _FirstOutput(nn.Module):
    """Picks the logits out of a model's tuple or dictionary of outputs."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, images: torch.Tensor) -> Any:
        output = self.inner(images)
        if isinstance(output, Mapping):
            return output["logits"] if "logits" in output else next(iter(output.values()))
        return output[0] if isinstance(output, Sequence) else output


def _late_batch_norms(module: nn.Module) -> list[nn.BatchNorm2d]:
    """The last quarter of the trained batch norms.

    Their statistics follow how much of their small map is border, which depends on the input size
    alone. Early ones follow how large objects appear, which augmentation changes.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    trained = [m for m in layers if m.running_mean is not None and m.running_mean.any()]
    return trained[len(trained) * 3 // 4 :]


def _for_inference(module: nn.Module) -> nn.Module:
    return _FirstOutput(module).cpu().float().eval().requires_grad_(False)


def _load(
    module: nn.Module, saved: Checkpoint, name: str
) -> tuple[nn.Module | None, dict[str, Any] | None]:
    """Load the weights. Returns the EMA copy, and the normalization of a wrapper, if saved."""
    buffers = {} if level_buffers(module.state_dict()) else level_buffers(saved.weights)
    weights = {key: value for key, value in saved.weights.items() if key not in buffers.values()}
    load_weights(module, weights, name)
    twin = None
    if averages := averaged_copy(module, saved.tensors):
        twin = copied(module)
        twin.load_state_dict(averages, strict=False)
    mean, std = unit_levels(
        *(numbers(saved.weights.get(buffers.get(n, ""))) for n in ("mean", "std"))
    )
    return twin, {"mean": mean, "std": std} if mean else None


def _with_real_channels(declared: Declared, module: nn.Module) -> Declared:
    """Take the channels from the first convolution. If they differ, mean and std are unknown."""
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    if first is None or first.in_channels not in (1, 3) or first.in_channels == declared.channels:
        return declared
    return replace(declared, channels=first.in_channels, mean=None, std=None)
