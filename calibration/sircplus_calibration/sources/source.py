"""What is known of a model once it has been loaded, wherever it came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import onnx

from sircplus.arrays import Array
from sircplus.images.preprocessing import Preprocessing


@dataclass(frozen=True)
class Declared:
    """The model's own word on its input. Whatever it leaves None must come from the user."""

    size: tuple[int, int] | None = None
    size_is_fixed: bool = False
    channels: int | None = None
    crop_fraction: float | None = None
    fit: str | None = None
    interpolation: str = "bilinear"
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None


@dataclass(frozen=True)
class Export:
    """An ONNX model, and the original as a function of normalized N × C × H × W input."""

    model: onnx.ModelProto
    original: Callable[[Array], Array]
    channels_last: bool = False


class ModelSource(Protocol):
    name: str
    declared: Declared

    def export(self, preprocessing: Preprocessing) -> Export: ...

    def class_entries(self, count: int) -> list[str] | None:
        """The model's own class names, if it has any for this many outputs."""


def imagenet_entries(count: int) -> list[str] | None:
    """ImageNet's WordNet ids and names in output order, if timm is installed to supply them."""
    if count != 1000:
        return None
    try:
        from timm.data import ImageNetInfo
    except ModuleNotFoundError:
        return None
    info: Any = ImageNetInfo()
    return [
        f"{info.index_to_label_name(index)} {info.index_to_description(index, detailed=False)}"
        for index in range(count)
    ]
