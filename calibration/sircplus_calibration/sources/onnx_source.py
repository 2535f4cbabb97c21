"""A model that the user has exported to ONNX already."""

import copy
import math
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import onnx
from onnx import helper, numpy_helper

from sircplus.arrays import Array
from sircplus.backends.onnx_runtime import open_session
from sircplus.errors import UsageError
from sircplus.images.preprocessing import Preprocessing
from sircplus_calibration.sources.onnx_file import (
    is_bare_squeeze,
    keep_scores,
    read_model,
    recorded_names,
    recorded_preprocessing,
)
from sircplus_calibration.sources.source import Declared, Export, Observation, own_entries


class OnnxSource:
    """Its input is a batch of images with channels first or last, of grey ones, or of flat rows."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        if not path.is_file():
            raise UsageError(f"The model file {path} does not exist.")
        try:
            self._model = read_model(path)
            mapped_names = keep_scores(self._model.graph)
            self._session = open_session(self._model.SerializeToString())
        except UsageError:
            raise
        except Exception as error:  # protobuf's and ONNX Runtime's errors share no base class
            raise UsageError(f"{path} is not an ONNX model that can be run: {error}") from error
        inputs = self._session.get_inputs()
        shape = inputs[0].shape if len(inputs) == 1 else []
        if len(shape) not in (2, 3, 4) or (len(shape) == 3 and 3 in shape[::2]):
            found = ", ".join(f"{given.name} {given.shape}" for given in inputs)
            raise UsageError(
                f"{path} must take one batch of images, with the batch as its first axis. It "
                f"takes: {found}."
            )
        self._input = next(i for i in self._model.graph.input if i.name == inputs[0].name)
        batch, *self._axes = (n if isinstance(n, int) and n > 0 else None for n in shape)
        self._batch = batch or (2 if any(map(is_bare_squeeze, self._model.graph.node)) else 1)
        self._channels_last = len(shape) == 4 and shape[1] not in (1, 3) and shape[3] in (1, 3)
        self._names = mapped_names or recorded_names(self._model, path)
        self.declared = self._with_own_shape(recorded_preprocessing(self._model, path))

    def class_entries(self, count: int) -> list[str] | None:
        return own_entries(self._names, count)

    def export(self, preprocessing: Preprocessing) -> Export:
        if (channels := self.declared.channels) not in (None, preprocessing.channels):
            raise UsageError(f"{self.name} takes {channels} channel(s). Omit --channels.")
        if len(self._axes) == 1 and self._axes[0] not in (None, math.prod(preprocessing.shape)):
            raise UsageError(
                f"{self.name} takes {self._axes[0]} values for each image, but --input-size and "
                f"--channels give {math.prod(preprocessing.shape)}."
            )
        model = self._model if len(self._axes) == 3 else self._with_four_axes(preprocessing)
        return Export(model, self._run, self._channels_last)

    def observe(self, inputs: Array) -> Observation:
        return Observation(self._run(inputs))

    def switched(
        self, ema: bool | None, transform_input: bool | None, channels_last: bool | None = None
    ) -> Self:
        source = copy.copy(self)
        if channels_last is not None:
            source._channels_last = channels_last
        return source

    def _with_own_shape(self, recorded: Declared) -> Declared:
        axes = self._axes
        if len(axes) == 1:  # a row does not show in which order it holds the colours
            if axes[0] and axes[0] % 3:
                return replace(recorded, channels=1)
            assumed = recorded.assumed | {"channels_last"}
            return replace(recorded, channels_last=False, assumed=assumed)
        axes = [1, *axes] if len(axes) == 2 else axes
        channels, height, width = (axes[2], *axes[:2]) if self._channels_last else axes
        if channels is None and len(recorded.mean or ()) == 3:  # Optimum leaves every axis open
            channels = 3
        size = (height, width) if height and width else None
        return replace(
            recorded, size=size or recorded.size, size_is_fixed=bool(size), channels=channels
        )

    def _with_four_axes(self, preprocessing: Preprocessing) -> onnx.ModelProto:
        model = copy.deepcopy(self._model)
        model.ir_version = max(model.ir_version, 4)  # constants need not be inputs since then
        given = next(i for i in model.graph.input if i.name == self._input.name)
        own = np.array([0, -1] if len(self._axes) == 1 else [0, *preprocessing.size], np.int64)
        model.graph.initializer.append(numpy_helper.from_array(own, "sircplus_shape"))
        reshape = helper.make_node("Reshape", ["sircplus_images", "sircplus_shape"], [given.name])
        model.graph.node.insert(0, reshape)
        given.name, axes = reshape.input[0], given.type.tensor_type.shape.dim
        del axes[1:]
        first = (preprocessing.channels, *preprocessing.size)
        for length in preprocessing.shape if self._channels_last else first:
            axes.add(dim_value=length)
        return model

    def _run(self, inputs: Array) -> Array:
        dtype = helper.tensor_dtype_to_np_dtype(self._input.type.tensor_type.elem_type)
        shape = {1: (-1,), 2: inputs.shape[2:]}.get(len(self._axes))
        inputs = inputs.transpose(0, 2, 3, 1) if self._channels_last else inputs
        inputs = inputs.reshape(len(inputs), *shape) if shape else inputs
        if np.issubdtype(dtype, np.integer):
            inputs = inputs.round()
        batches = (np.stack([image.astype(dtype)] * self._batch) for image in inputs)
        first = [self._model.graph.output[0].name]
        outputs = (self._session.run(first, {self._input.name: batch})[0] for batch in batches)
        # A bare squeeze leaves a single image's output without its batch axis.
        return np.stack([(o if o.ndim > 1 else o.reshape(self._batch, -1))[0] for o in outputs])
