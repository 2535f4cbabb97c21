"""What is known of a model once it has been loaded, wherever it came from."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import onnx

from sircplus.arrays import Array
from sircplus.images.preprocessing import Preprocessing

CUSTOMARY_CROP = 0.875
# What fine-tuning may have changed, so that published or recorded settings are only a first guess.
TRAINING_CHOICES = frozenset({"size", "crop", "levels", "bgr"})
SWITCHES = ("ema", "transform_input", "channels_last")


@dataclass(frozen=True)
class Declared:
    """The preprocessing that a model declares. Whatever it leaves None must come from the user.

    Each of `SWITCHES` is None for a model that has no such choice. `certain` names the settings
    that cannot be otherwise. `levels_are_layers` says that the mean and deviation come from a
    wrapper's buffers. `keeps_crop` says that the crop was recorded, and is not merely the
    architecture's. `accuracy` is what training measured.
    """

    size: tuple[int, int] | None = None
    size_is_fixed: bool = False
    channels: int | None = None
    crop_fraction: float | None = None
    fit: str | None = None
    interpolation: str = "bilinear"
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    levels_are_layers: bool = False
    bgr: bool = False
    rounds_as_transformers: bool = False
    ema: bool | None = None
    transform_input: bool | None = None
    channels_last: bool | None = None
    certain: frozenset[str] = frozenset()
    keeps_crop: bool = False
    accuracy: float | None = None

    @property
    def assumed(self) -> frozenset[str]:
        """The settings that may be wrong, whether they were guessed or read from a file."""
        switches = {name for name in SWITCHES if getattr(self, name) is not None}
        fixed = {"size": self.size_is_fixed, "levels": self.levels_are_layers}
        return (TRAINING_CHOICES | switches) - self.certain - set(filter(fixed.get, fixed))

    def at_size(self, size: tuple[int, int]) -> Self:
        """With another input size, and then the customary crop in place of the architecture's."""
        if size == self.size or self.keeps_crop or self.fit != "crop":
            return replace(self, size=size)
        return replace(self, size=size, crop_fraction=CUSTOMARY_CROP)


class Observation(NamedTuple):
    """A batch's outputs, and each channel's mean and mean square at the late batch norms.

    Both moments are in units of the running statistics, so training images give 0 and 1.
    """

    outputs: Array
    moments: Array | None = None


@dataclass(frozen=True)
class Export:
    """An ONNX model, and the original as a function of normalized N × C × H × W input."""

    model: onnx.ModelProto
    original: Callable[[Array], Array]
    channels_last: bool = False


class ModelSource(Protocol):
    """A loaded model that can be run and exported."""

    name: str
    declared: Declared

    def export(self, preprocessing: Preprocessing) -> Export: ...

    def observe(self, inputs: Array) -> Observation:
        """Run the original on normalized N × C × H × W input."""

    def switched(
        self, ema: bool | None, transform_input: bool | None, channels_last: bool | None = None
    ) -> Self:
        """The same model, with those of these choices that it has."""

    def class_entries(self, count: int) -> list[str] | None:
        """The model's own class names, if it has any for this many outputs."""


def own_entries(names: Sequence[str] | None, count: int) -> list[str] | None:
    """A model's names, unless they are placeholders. ImageNet's get their WordNet ids."""
    imagenet = imagenet_entries(count)
    if not names or len(names) != count or all(re.fullmatch(r"LABEL_\d+", n) for n in names):
        return imagenet
    pairs = [
        (name, *entry.split(" ", 1)) for name, entry in zip(names, imagenet or (), strict=False)
    ]
    alike = sum(name.replace("_", " ").lower() in words.lower() for name, _, words in pairs)
    return [f"{synset} {name}" for name, synset, _ in pairs] if alike > 0.8 * count else list(names)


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
