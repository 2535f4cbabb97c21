"""Loading a pretrained encoder, on whose features a kernel head is fitted."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from onnx import TensorProto

from sircplus.backends.base import FEATURES
from sircplus.errors import UsageError, needs_extra
from sircplus.images.preprocessing import Preprocessing
from sircplus_calibration.graph.network import Network, encoder_network, normalized
from sircplus_calibration.graph.probes import probe_pixels
from sircplus_calibration.sources.onnx_source import OnnxSource
from sircplus_calibration.sources.source import Export

_IMAGENET_LEVELS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_RAW_LEVELS = {"mean": (0, 0, 0), "std": (1 / 255,) * 3}
_USUAL_SIDE = 224


class Automatic(NamedTuple):
    """What `auto` stands for in one option: a timm model, and the side of its input."""

    option: str
    name: str
    side: int


@dataclass(frozen=True)
class Encoder:
    """`export` gives a row of numbers for each image. `preprocessing` shows it the whole image."""

    name: str
    export: Export
    preprocessing: Preprocessing

    def framed_like(self, main: Preprocessing) -> Preprocessing:
        """Its own size and levels, on the part of the picture that the main model sees."""
        size, fit, resize = self.preprocessing.size, main.fit, self.preprocessing.size
        if fit == "crop" and main.size[0] * size[1] != main.size[1] * size[0]:
            fit = "squash"  # a window of another shape would miss some of that part
        if fit == "crop":
            height, width = (round(side * size[0] / main.size[0]) for side in main.resize)
            resize = (height, width)
        changes = {"fit": fit, "resize": resize, "value_range": main.value_range}
        return self.preprocessing.model_copy(update=changes)

    def network(self, shared: Preprocessing | None = None) -> Network:
        """The graph that gives its rows as features. With `shared`, it resizes those pixels."""
        own = self.preprocessing
        return encoder_network(self.name, self.export, own, shared or own)


def load_encoder(spec: str, automatic: Automatic) -> Encoder:
    """`spec` is `auto`, `timm:NAME`, a timm folder, a file of `auto`'s weights or an .onnx file.

    `@SIDE` after it sets the input size.
    """
    side = None
    if sized := re.fullmatch(r"(.+)@([1-9]\d{0,3})", spec):
        spec, side = sized[1], int(sized[2])
    if spec.lower().endswith(".onnx"):
        return _from_onnx(Path(spec), side)
    if spec != "auto" and not spec.startswith("timm:") and not Path(spec).exists():
        raise UsageError(
            f"{automatic.option} takes auto, timm:NAME, a folder or file of weights, or an .onnx "
            f"file, and there is no {spec}."
        )
    with needs_extra("torch", f"{automatic.option} {spec}"):
        import onnxscript  # noqa: F401 (the exporter needs it)

        from sircplus_calibration.sources.timm_encoder import export_timm_encoder
    return Encoder(*export_timm_encoder(spec, side, *automatic))


def _from_onnx(path: Path, side: int | None) -> Encoder:
    """A graph that takes uint8, as those in a bundle do, normalizes its input itself."""
    source = OnnxSource(path)
    declared = source.declared
    if declared.channels not in (None, 3):
        raise UsageError(f"The encoder {path} must take three channels.")
    if side and declared.size not in (None, (side, side)):
        raise UsageError(f"The encoder {path} takes only the size {declared.size}. Omit @{side}.")
    size = declared.size or (side or _USUAL_SIDE,) * 2
    shape = {"size": size, "resize": size, "fit": "squash", "interpolation": "bicubic"}
    shape["resizer"] = "simd"
    own = Preprocessing.model_validate(shape | _IMAGENET_LEVELS)
    export = source.export(own)
    graph = export.model.graph
    if graph.input[0].type.tensor_type.elem_type == TensorProto.UINT8:
        own = Preprocessing.model_validate(shape | _RAW_LEVELS)
    graph.output.sort(
        key=lambda out: (out.name != FEATURES, len(out.type.tensor_type.shape.dim) != 2)
    )
    try:
        rows = export.original(normalized(probe_pixels(own)[:1], own))
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise UsageError(
            f"The encoder {path} fails on input of {size[0]}×{size[1]}: {error} Give its size, as "
            f"in {path}@256."
        ) from error
    if rows.ndim != 2:
        raise UsageError(
            f"The encoder {path} must give one row of numbers for each image, and gives the shape "
            f"{rows.shape[1:]}. Export it with its pooling."
        )
    return Encoder(source.name, export, own)
