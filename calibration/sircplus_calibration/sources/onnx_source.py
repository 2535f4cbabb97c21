"""An .onnx file, with its external weights, metadata and configuration files."""

import ast
import copy
import json
import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
from onnx import TensorProto, external_data_helper, helper, numpy_helper

from sircplus.arrays import Array
from sircplus.backends.onnx_runtime import open_session
from sircplus.errors import UsageError
from sircplus.images.preprocessing import Preprocessing
from sircplus_calibration.data.class_list import NAME_KEYS, names_in
from sircplus_calibration.data.text import read_text
from sircplus_calibration.sources.hugging_face import declared_by_processor
from sircplus_calibration.sources.source import Declared, Export, Observation, own_entries

_SCORE_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_PIXEL_RANGES = {
    "nominalrange_0_255": ([0.0], [1 / 255]),
    "normalized_0_1": ([0.0], [1.0]),
    "normalized_1_1": ([0.5], [0.5]),
}


class OnnxSource:
    """A `ModelSource` whose input has its channels first or last, is grey, or is a flat row."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        if not path.is_file():
            raise UsageError(f"The model file {path} does not exist.")
        try:
            self._model = _read_model(path)
            mapped_names = _keep_scores(self._model.graph)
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
        metadata = {entry.key: entry.value for entry in self._model.metadata_props}
        self._names = mapped_names or _recorded_names(metadata, path)
        self.declared = self._with_own_shape(_recorded_preprocessing(metadata, path))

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
            return replace(recorded, channels_last=False)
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


def _read_model(path: Path) -> onnx.ModelProto:
    """Load the model with its external weights.

    Linked weights must lie beside the file's own target, as in Hugging Face's cache. A link to
    anywhere else could copy any of the user's files into the bundle.
    """
    model = onnx.load(path, format="protobuf", load_external_data=False)
    home = path.resolve().parent
    for tensor in filter(external_data_helper.uses_external_data, model.graph.initializer):
        location = next(entry for entry in tensor.external_data if entry.key == "location")
        file = path.parent / location.value
        if not file.exists():
            raise UsageError(f"{path} keeps its weights in {file}, which does not exist.")
        beside = file.resolve().parent == home
        if (file.is_symlink() and not beside) or file.stat().st_nlink > 1:
            raise UsageError(
                f"{path} keeps its weights in {file}, which is a link. Copy both files into a new "
                "folder with `cp -L`, and give that copy."
            )
        if beside:
            location.value = file.resolve().name
            external_data_helper.load_external_data_for_tensor(tensor, str(home))
    onnx.load_external_data_for_model(model, str(path.parent))
    return model


def _keep_scores(graph: onnx.GraphProto) -> list[str] | None:
    """Drop the outputs that name the winning class, and undo a ZipMap. Gives that one's names."""
    maps = {node.output[0]: node for node in graph.node if node.op_type == "ZipMap"}
    scores, names = [], None
    for output in graph.output:
        if node := maps.get(output.name):
            scores.append(helper.make_tensor_value_info(node.input[0], TensorProto.FLOAT, None))
            names = [label.decode() for part in node.attribute for label in part.strings]
        elif output.type.tensor_type.elem_type in _SCORE_TYPES:
            scores.append(output)
    if not scores:
        raise UsageError("The model gives only its answer. Export it with the scores as an output.")
    graph.ClearField("output")
    graph.output.extend(scores)
    needed = {output.name for output in scores}
    for node in reversed(list(graph.node)):
        if not needed.isdisjoint(node.output):
            needed.update(node.input)
        elif node.domain == "ai.onnx.ml":
            graph.node.remove(node)
    return names or None


def is_bare_squeeze(node: onnx.NodeProto) -> bool:
    """`squeeze()` without axes, which also drops the batch axis of a single image."""
    return node.op_type == "Squeeze" and not any(node.input[1:]) and not node.attribute


def _recorded_names(metadata: dict[str, str], path: Path) -> list[str] | None:
    """The class names in the metadata (Ultralytics) or in a `config.json` (Optimum)."""
    for key in filter(metadata.__contains__, NAME_KEYS):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError):
                if names := names_in(parse(metadata[key])):
                    return names
    return names_in(_configuration(path, "config.json").get("id2label"))


def _recorded_preprocessing(metadata: dict[str, str], path: Path) -> Declared:
    """The preprocessing that the exporter left in a configuration file, or in the metadata."""
    if config := _configuration(path, name := "preprocessor_config.json"):
        try:
            return declared_by_processor(config)
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise UsageError(f"The {name} of {path} has a faulty value: {error}.") from error
    if metadata.get("task") == "classify":  # Ultralytics
        sides = [int(side) for side in re.findall(r"\d+", metadata.get("imgsz", ""))]
        size = (sides[0], sides[-1]) if sides else None
        return Declared(size, fit="crop", crop_fraction=1, keeps_crop=True, mean=[0], std=[1])
    # ONNX's own keys, which Azure's Custom Vision writes.
    image = {key.casefold(): value.casefold() for key, value in metadata.items()}
    mean, std = _PIXEL_RANGES.get(image.get("image.nominalpixelrange", ""), (None, None))
    bgr = image.get("image.bitmappixelformat", "").startswith("bgr")
    return Declared(mean=mean, std=std, bgr=bgr)


def _configuration(model: Path, name: str) -> dict[str, Any]:
    """A JSON file beside the model, or above the `onnx` folder of a model from the hub."""
    folder = model.absolute().parent
    for file in [folder / name, *([folder.parent / name] if folder.name == "onnx" else [])]:
        if file.is_file():
            try:
                content = json.loads(read_text(file))
            except ValueError as error:
                raise UsageError(f"{file} is not valid JSON: {error}.") from error
            return content if isinstance(content, dict) else {}
    return {}
