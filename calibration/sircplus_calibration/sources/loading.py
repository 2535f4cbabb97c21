"""From a model's specification to its source."""

import os
from pathlib import Path

from sircplus.errors import UsageError, needs_extra
from sircplus_calibration.foreign import CHECKPOINTS, naming_formats
from sircplus_calibration.sources.onnx_source import OnnxSource
from sircplus_calibration.sources.source import ModelSource

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar")
_FOREIGN_SUFFIXES = (".h5", ".keras", ".pb", ".tflite", ".pkl")


def load_source(
    model: object, checkpoint: Path | None = None, size: tuple[int, int] | None = None
) -> ModelSource:
    """Load a module, or what `--model` names."""
    file = Path(checkpoint or (model if isinstance(model, str | os.PathLike) else ""))
    with naming_formats(file, {} if file.suffix == ".onnx" else CHECKPOINTS):
        return _load(model, checkpoint, size)


def _load(model: object, checkpoint: Path | None, size: tuple[int, int] | None) -> ModelSource:
    if isinstance(model, str | os.PathLike):
        spec = model = str(model)
        if spec.lower().endswith(".onnx"):
            if checkpoint:
                raise UsageError("An .onnx file holds its own weights. Omit --checkpoint.")
            return OnnxSource(Path(spec))
        if spec.lower().endswith(_CHECKPOINT_SUFFIXES):
            raise UsageError(
                f"{spec} looks like a checkpoint, which holds weights but no architecture. Name "
                f"that too, for example: --model timm:resnet18 --checkpoint {spec}"
            )
        if ":" not in spec and spec.endswith(".py"):
            raise UsageError(f"Add the function or class that builds the model: {spec}:NAME.")
        if ":" not in spec and any(Path(spec).glob("*config.json")):
            raise UsageError(f"For a folder that transformers wrote, use --model hf:{spec}.")
        if ":" not in spec and (Path(spec).exists() or spec.lower().endswith(_FOREIGN_SUFFIXES)):
            raise UsageError(
                f"{spec} is neither an .onnx file nor a PyTorch model's name. Export a model from "
                "another framework to ONNX; for PyTorch, use --model timm:NAME --checkpoint FILE."
            )
        if ":" not in spec:
            likely = f"timm:{spec.removeprefix('timm/')}, torchvision:{spec}"
            if "/" in spec.removeprefix("timm/"):
                likely = f"hf:{spec}"
            raise UsageError(
                f"{spec!r} does not name a model. Use {likely}, module:callable or the path of an "
                ".onnx file."
            )
    with needs_extra("torch", "A PyTorch model"):
        import onnxscript  # noqa: F401 (the exporter needs it, and would say so far less clearly)

        from sircplus_calibration.sources.torch_source import TorchSource
    return TorchSource(model, checkpoint, size)
