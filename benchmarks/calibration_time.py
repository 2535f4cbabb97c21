"""A default calibration of ResNet-50 from an empty cache, and again with ten more images."""

import shutil
import tempfile
import time
from pathlib import Path

from benchmarks.serving import engine_ceiling
from benchmarks.workspace import Workspace, arguments, print_table
from sircplus.bundle.reading import read_manifest
from sircplus.images.files import walk_images
from sircplus.process import claim_process


def main() -> None:
    given = arguments(__doc__).parse_args()
    claim_process()
    imagenet, seconds = given.data / "imagenet", {}
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        space = Workspace(given.data, work, given.device)
        train = shutil.copytree(imagenet / "train", work / "train")
        aside = {path: work / path.name for path in sorted(walk_images(train))[::165][:10]}
        for name, moves in (("Without ten images", aside), ("Again, with them", _reversed(aside))):
            for source, destination in moves.items():
                source.rename(destination)
            started = time.perf_counter()
            bundle = space.bundle(name, f"--cache={work / 'cache'}", train=train)
            seconds[name] = time.perf_counter() - started
        counts = read_manifest(bundle).counts
        bare = (counts.training + counts.validation) / engine_ceiling(
            bundle, "fp32", given.device, 8
        )
    rows = [[name, f"{spent:.1f}", f"{spent / bare:.2f}"] for name, spent in seconds.items()]
    print_table(f"A bare fp32 pass takes {bare:.1f} s", ["Calibration", "Seconds", "Passes"], rows)


def _reversed(moves: dict[Path, Path]) -> dict[Path, Path]:
    return {destination: source for source, destination in moves.items()}


if __name__ == "__main__":
    main()
