"""Demo traffic that drifts and recovers, so that the dashboard and the alerts have work to do.

    python -m sircplus_calibration.demo.traffic DEMO_FOLDER URL

It runs in the serving image, so it imports neither PyTorch nor scikit-learn.
"""

import io
import itertools
import os
import random
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from PIL import Image

from sircplus.images.files import walk_images


@dataclass(frozen=True)
class Phase:
    """The shares of images that are not plain digits."""

    name: str
    blended: float = 0
    foreign: float = 0


PHASES = (
    Phase("clean digits"),
    Phase("digits written over each other", blended=0.4),
    Phase("images that are not digits", foreign=0.35),
    Phase("clean digits"),
)
_BROKEN = 0.01


def uploads(folder: Path, phase_length: int, seed: int = 0) -> Iterator[tuple[Phase, bytes]]:
    """The phases in turn, without end. Each drift builds up over the first half of its phase."""
    digits = list(walk_images(folder / "test"))
    foreign = list(walk_images(folder / "samples" / "other"))
    chance = random.Random(seed)
    for phase in itertools.cycle(PHASES):
        for position in range(phase_length):
            strength, digit = min(1, 2 * position / phase_length), chance.choice(digits)
            if chance.random() < _BROKEN:
                yield phase, b"not an image"
            elif chance.random() < strength * phase.blended:
                yield phase, _blend(digit, chance.choice(digits))
            elif chance.random() < strength * phase.foreign:
                yield phase, chance.choice(foreign).read_bytes()
            else:
                yield phase, digit.read_bytes()


def send(
    folder: Annotated[Path, typer.Argument(exists=True, help="Written by `sircplus demo`.")],
    url: Annotated[str, typer.Argument(help="The service.")],
    rate: Annotated[float, typer.Option(min=0.01, help="Requests a second, at most.")] = 10,
    phase_length: Annotated[int, typer.Option(min=1, help="Requests in each phase.")] = 2400,
    requests: Annotated[int | None, typer.Option(min=0, help="Stop after this many.")] = None,
) -> None:
    """Send the demo's images. The first of SIRCPLUS_API_KEYS is used, if that is set."""
    keys = os.environ.get("SIRCPLUS_API_KEYS", "").replace(",", " ").split()
    # The service is a neighbour, so a proxy from the environment must not be used.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.addheaders = [("X-API-Key", key) for key in keys[:1]]
    limited = itertools.islice(uploads(folder, phase_length), requests)
    for phase, group in itertools.groupby(limited, key=lambda upload: upload[0]):
        typer.echo(f"Sending {phase.name}", err=True)
        for _, upload in group:
            try:
                with opener.open(f"{url.rstrip('/')}/v1/predict", upload, timeout=30) as response:
                    response.read()
            except OSError as error:  # a broken upload is meant to fail, and a restart passes
                typer.echo(f"A request failed: {error}", err=True)
            time.sleep(1 / rate)


def _blend(one: Path, other: Path) -> bytes:
    encoded = io.BytesIO()
    with Image.open(one) as first, Image.open(other) as second:
        Image.blend(first, second, 0.5).save(encoded, "PNG")
    return encoded.getvalue()


if __name__ == "__main__":
    typer.run(send)
