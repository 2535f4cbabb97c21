"""Traffic for the demo's review loop, in which a class that the model never saw has turned up."""

from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageOps

NEWCOMERS = "upside-down 2s and 5s"


@dataclass(frozen=True)
class Lot:
    """Digits in class folders, and newcomers."""

    known: Path
    unknown: Path

    @property
    def labels(self) -> dict[Path, str | None]:
        """The truth about each image; None for no class."""
        known = {path: path.parent.name for path in sorted(self.known.glob("*/*"))}
        return {**known, **dict.fromkeys(sorted(self.unknown.iterdir()))}


def write_lots(demo: Path, folder: Path) -> tuple[Lot, Lot]:
    """Two lots with no image in common: one is the traffic, and the other judges the result."""
    traffic, judge = lots = [Lot(folder / n / "known", folder / n / "unknown") for n in "ab"]
    for number, path in enumerate(sorted(demo.glob("test/*/*.png"))):
        (place := lots[number % 2].known / path.parent.name).mkdir(parents=True, exist_ok=True)
        (place / path.name).write_bytes(path.read_bytes())
    for number, path in enumerate(sorted(demo.glob("train/[25]/*.png"))):
        (place := lots[number % 2].unknown).mkdir(exist_ok=True)
        with Image.open(path) as digit:
            ImageOps.flip(digit).save(place / path.name)
    return traffic, judge
