"""How a picture is brought to the model's input size."""

from importlib.metadata import version
from typing import Annotated, Literal, Self

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, model_validator

from sircplus.arrays import Array

try:
    import cykooz_resizer as simd
except ModuleNotFoundError:  # it has no wheel for Linux on Arm
    simd = None

Fit = Literal["crop", "squash", "pad"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Side = Annotated[int, Field(ge=1, le=16384)]

_SIMD_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}


class Preprocessing(BaseModel):
    """Resize to `resize` as `fit` says, then cut `size` from the centre. Both are (height, width).

    `mean` and `std` apply to values in 0..1, in the model's channel order, inside the graph.
    The `simd` resizer has Pillow's filters at three times its speed, but rounds differently.
    A crop that would start between two pixels takes the even one, as torchvision's does, or with
    `floor_crop` the first, as transformers' does.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    size: tuple[Side, Side]
    resize: tuple[Side, Side]
    fit: Fit = "crop"
    interpolation: Interpolation = "bilinear"
    resizer: Literal["pillow", "simd"] = "pillow"
    floor_crop: bool = False
    channels: Literal[1, 3] = 3
    bgr: bool = False
    mean: tuple[float, ...]
    std: tuple[Annotated[float, Field(gt=0)], ...]
    value_range: tuple[float, float] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not len(self.mean) == len(self.std) == self.channels:
            raise ValueError(f"mean and std need one value for each of {self.channels} channel(s)")
        if self.resize[0] < self.size[0] or self.resize[1] < self.size[1]:
            raise ValueError("the resized image must be at least as large as the input size")
        if self.value_range and self.value_range[0] >= self.value_range[1]:
            raise ValueError("the value range must run from low to high")
        return self

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.size, self.channels)

    def apply(self, picture: Image.Image) -> Array:
        """The pixels of an upright `L` or `RGB` picture, as height × width × channels."""
        if self.channels == 1 and picture.mode != "L":
            picture = picture.convert("L")
        window = self._window(picture)
        if self.channels == 3 and window.mode != "RGB":
            window = window.convert("RGB")
        return np.asarray(window).reshape(self.shape)

    def _window(self, picture: Image.Image) -> Image.Image:
        height, width = self.size
        scaled_width, scaled_height = self._scaled_size(*picture.size)
        left, top = _centred(scaled_width, width), _centred(scaled_height, height)
        if self.fit == "pad":
            fill = [round(255 * value) for value in (self.mean[::-1] if self.bgr else self.mean)]
            canvas = Image.new("RGB" if self.channels == 3 else "L", (width, height), tuple(fill))
            whole = self._resized(picture, (scaled_width, scaled_height), (0, 0, *picture.size))
            canvas.paste(whole, (-left, -top))
            return canvas
        if self.floor_crop:
            left, top = (scaled_width - width) // 2, (scaled_height - height) // 2
        # Resampling only the window that survives the crop keeps a 20,000 × 8 strip small.
        box = (
            left * picture.width / scaled_width,
            top * picture.height / scaled_height,
            (left + width) * picture.width / scaled_width,
            (top + height) * picture.height / scaled_height,
        )
        return self._resized(picture, (width, height), box)

    def _resized(
        self, picture: Image.Image, size: tuple[int, int], box: tuple[float, float, float, float]
    ) -> Image.Image:
        resample = Image.Resampling[self.interpolation.upper()]
        if self.resizer == "pillow" or self.interpolation not in _SIMD_FILTERS:
            return picture.resize(size, resample, box=box)
        left, top, right, bottom = box
        if simd is None:  # With its passes in the same order, Pillow gives nearly the same pixels.
            width = picture.width
            rows = picture.resize((width, size[1]), resample, box=(0, top, width, bottom))
            return rows.resize(size, resample, box=(left, 0, right, size[1]))
        options = simd.ResizeOptions(
            simd.ResizeAlg.convolution(getattr(simd.FilterType, _SIMD_FILTERS[self.interpolation])),
            crop_box=simd.CropBox(left, top, right - left, bottom - top),
        )
        resized = Image.new(picture.mode, size)
        simd.Resizer().resize_pil(picture, resized, options)
        return resized

    def _scaled_size(self, width: int, height: int) -> tuple[int, int]:
        goal_height, goal_width = self.resize
        if self.fit == "squash":
            return goal_width, goal_height
        if self.fit == "crop" and goal_width == goal_height:
            # torchvision truncates the longer side where timm's other modes round it.
            shorter = min(width, height)
            return goal_width * width // shorter, goal_height * height // shorter
        ratios = (goal_width / width, goal_height / height)
        ratio = max(ratios) if self.fit == "crop" else min(ratios)
        return max(1, round(width * ratio)), max(1, round(height * ratio))


class Thumbnail(Preprocessing):
    """The whole picture, no larger than `size`. Deep images get the bundle's range of values.

    It is defined here, since a decoding process must import whatever it is sent.
    """

    def apply(self, picture: Image.Image) -> Array:
        picture.thumbnail(self.size)
        return np.asarray(picture)


def pixel_libraries() -> dict[str, str]:
    """The versions of the libraries on which a file's pixels depend."""
    names = ["sircplus", "pillow", "pillow-heif", *(["cykooz-resizer"] if simd else [])]
    return {name: version(name) for name in names}


def _centred(outer: int, inner: int) -> int:
    return round((outer - inner) / 2) if outer >= inner else -((inner - outer) // 2)
