"""The demo's images: scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak)."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from sklearn.datasets import load_digits

from sircplus.arrays import Array

SIDE = 32
SAMPLE_KINDS = ("clean", "hard", "other")
NEW_CLASS = "upside-down 2s and 5s"

_SPLITS = {"train": 900, "val": 600, "test": 297}
_SAMPLES_OF_EACH = 6


def write_images(folder: Path) -> None:
    """Class folders in `train`, `val` and `test`, and a few `samples` of each kind to show."""
    digits = load_digits()
    order = iter(np.random.default_rng(0).permutation(len(digits.target)))
    unseen: list[tuple[int, Image.Image]] = []
    for split, count in _SPLITS.items():
        for _, index in zip(range(count), order, strict=False):
            label, picture = int(digits.target[index]), _as_ink(digits.images[index])
            _save(picture, folder / split / str(label) / f"{index}.png")
            if split == "test":
                unseen.append((label, picture))

    examples = dict(reversed(unseen))
    hard = {
        f"{one}-over-{other}": Image.blend(examples[one], examples[other], 0.5)
        for one, other in ((1, 7), (3, 8), (4, 9), (5, 6), (2, 3), (0, 6))
    }
    clean = {f"digit-{label}": examples[label] for label in range(_SAMPLES_OF_EACH)}
    for kind, pictures in zip(SAMPLE_KINDS, (clean, hard, _non_digits()), strict=True):
        for name, picture in pictures.items():
            _save(picture, folder / "samples" / kind / f"{name}.png")


def write_new_class(demo: Path, *halves: Path) -> None:
    """Share out the test digits as `id` and a new class as `ood`, with no image in two halves."""
    for number, path in enumerate(sorted(demo.glob("test/*/*.png"))):
        with Image.open(path) as digit:
            _save(digit, halves[number % len(halves)] / "id" / path.parent.name / path.name)
    for number, path in enumerate(sorted(demo.glob("train/[25]/*.png"))):
        with Image.open(path) as digit:
            _save(ImageOps.flip(digit), halves[number % len(halves)] / "ood" / path.name)


def _as_ink(counts: Array) -> Image.Image:
    """8 × 8 counts of up to 16, as dark strokes on white."""
    small = Image.fromarray((255 - counts * 255 / 16).astype(np.uint8))
    return small.resize((SIDE, SIDE), Image.Resampling.BICUBIC)


def _non_digits() -> dict[str, Image.Image]:
    rows, columns = np.indices((SIDE, SIDE))
    patterns = {
        "noise": np.random.default_rng(0).integers(0, 256, (SIDE, SIDE)),
        "blank": np.full((SIDE, SIDE), 255),
        "chessboard": 255 * ((rows // 4 + columns // 4) % 2),
        "stripes": 255 * (rows // 3 % 2),
        "gradient": 4 * (rows + columns),
    }
    pictures = {name: Image.fromarray(pixels.astype(np.uint8)) for name, pixels in patterns.items()}
    triangle = Image.new("L", (SIDE, SIDE))
    ImageDraw.Draw(triangle).polygon([(1, 30), (30, 30), (16, 2)], fill=255)
    return pictures | {"triangle": ImageOps.invert(triangle)}


def _save(picture: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)
