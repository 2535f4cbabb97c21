"""Reading an .onnx file with what comes with it: external weights, metadata and configuration."""

import ast
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, external_data_helper, helper

from sircplus.errors import UsageError
from sircplus_calibration.data.class_list import NAME_KEYS, names_in
from sircplus_calibration.data.text import read_text
from sircplus_calibration.sources.processor_config import declared_by_processor
from sircplus_calibration.sources.source import Declared

_SCORE_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


def read_model(path: Path) -> onnx.ModelProto:
    """Linked weights must lie beside the file's own target, as in Hugging Face's cache.

    A link to anywhere else could copy any of the user's files into the bundle.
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


def keep_scores(graph: onnx.GraphProto) -> list[str] | None:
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


def recorded_names(model: onnx.ModelProto, path: Path) -> list[str] | None:
    """From the metadata, as Ultralytics writes them, or from the `config.json` of Optimum."""
    metadata = _metadata(model)
    for key in filter(metadata.__contains__, NAME_KEYS):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError):
                if names := names_in(parse(metadata[key])):
                    return names
    return names_in(_configuration(path, "config.json").get("id2label"))


def recorded_preprocessing(model: onnx.ModelProto, path: Path) -> Declared:
    """What the exporter left. Its library's own defaults are unknown, so the crop goes on trial."""
    if config := _configuration(path, name := "preprocessor_config.json"):
        try:
            return replace(declared_by_processor(config), assumed=frozenset({"crop"}))
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise UsageError(f"The {name} of {path} has a faulty value: {error}.") from error
    if _metadata(model).get("task") == "classify":  # Ultralytics
        assumed = frozenset({"crop", "levels", "bgr"})
        return Declared(fit="crop", crop_fraction=1, mean=[0], std=[1], assumed=assumed)
    return Declared(assumed=frozenset({"bgr"}))


def _metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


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
