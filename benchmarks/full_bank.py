"""What a request costs with a full bank of 12,500 rows, step by step, for each recipe."""

import subprocess
import time
from pathlib import Path

import numpy as np
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.contenders import Contender, ours
from benchmarks.load import build_request, closed_loop
from benchmarks.serving import Race, latency, rate, started
from benchmarks.workspace import SIRCPLUS, Workspace, arguments, print_table
from sircplus.arrays import unit_rows
from sircplus.classifier import SelectiveClassifier
from sircplus.images.decoding import decode
from sircplus.images.files import walk_images
from sircplus_service.observability.metrics import STEPS

_CROPS = 8


def write_crops(source: Path, folder: Path) -> None:
    """Enough distinct training images to fill the bank."""
    random = np.random.default_rng(0)
    for path in walk_images(source):
        picture = Image.open(path).convert("RGB")
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        for index in range(_CROPS):
            left, top, right, bottom = random.uniform(0, 0.25, 4) * (*picture.size, *picture.size)
            crop = picture.crop((left, top, picture.width - right, picture.height - bottom))
            crop.save(folder / path.parent.name / f"{path.stem}-{index}.jpg", quality=90)


def seconds_by_step(contender: Contender) -> np.ndarray:
    """The totals so far, followed by the number of requests."""
    with contender.awake():
        text = closed_loop(contender.port, [build_request("/metrics")], 1)[0].body.decode()
    samples = {
        (sample.name.rpartition("_")[2], sample.labels["stage"]): sample.value
        for family in text_string_to_metric_families(text)
        if family.name == "sircplus_stage_seconds"
        for sample in family.samples
    }
    return np.array([*(samples["sum", step] for step in STEPS), samples["count", "total"]])


def scoring_share(seconds: np.ndarray, whole: list[str]) -> float:
    return seconds[STEPS.index("scoring")] / sum(seconds[STEPS.index(step)] for step in whole)


def shortlist_agreement(bundle: Path, paths: list[Path]) -> str:
    classifier = SelectiveClassifier.load(bundle)
    stage = classifier.stages[0]
    pixels = [decode(path, classifier.manifest.preprocessing)[None] for path in paths]
    outputs = [stage.engine.run(image) for image in pixels]
    served = np.concatenate([stage.score(output)["knn"] for output in outputs])
    directions = unit_rows(np.concatenate([output.features for output in outputs]))
    similarities = np.sort(directions @ stage.statistics["bank"]["rows"].astype(np.float32).T)
    exact = 2 * similarities[:, -stage.variant.recipe.parameters.neighbours] - 2
    error = np.abs(served - exact)
    return (
        f"The shortlist finds the exact k-th neighbour for {np.mean(error < 1e-4):.1%} of the "
        f"validation images; the mean error of knn is {error.mean() / exact.std():.4f} σ."
    )


def main() -> None:
    given = arguments(__doc__).parse_args()
    space, crops = Workspace(given.data, given.work, given.device), given.work / "crops"
    if not crops.exists():
        write_crops(given.data / "imagenet/train", crops)
    recipes = {
        "paper": ["--recipe=paper"],
        "tuned": [],
        "outliers": [f"--outliers={given.data / 'imagenet/outliers'}"],
    }
    bundles = {
        name: space.bundle(f"full-{name}", *options, train=crops)
        for name, options in recipes.items()
    }
    field = [ours(name, bundle, given.device) for name, bundle in bundles.items()]
    images = [path.read_bytes() for path in walk_images(given.data / "photos")]
    with started(field, images[0]):
        before = np.array([seconds_by_step(contender) for contender in field])
        alone = Race(rounds=12, seconds=1).run(field, images, (1,))
        between = np.array([seconds_by_step(contender) for contender in field])
        busy = Race(rounds=6, seconds=2).run(field, images, (8,))
        after = np.array([seconds_by_step(contender) for contender in field])
        rows = [
            [
                contender.name,
                *(f"{1000 * seconds / lone[-1]:.2f}" for seconds in lone[:-1]),
                f"{scoring_share(lone, ['total']):.1%}",
                f"{latency(alone, contender, 1):.2f}",
                f"{rate(busy, contender, 8):.1f}",
                f"{scoring_share(loaded, ['decode', 'inference', 'scoring']):.1%}",
                f"{contender.megabytes:.0f}",
                f"{contender.start_seconds:.1f}",
            ]
            for contender, lone, loaded in zip(
                field, between - before, after - between, strict=True
            )
        ]
    header = ["Recipe", *STEPS, "Scoring's share", "p50", "8 at once: a second"]
    header += ["Scoring's share of the work", "MB", "Start, s"]
    print_table("Milliseconds for one client", header, rows)
    print(shortlist_agreement(bundles["paper"], list(walk_images(given.data / "imagenet/val"))))
    started_at = time.perf_counter()
    subprocess.run([*SIRCPLUS, "--help"], check=True, capture_output=True)
    print(f"sircplus --help: {time.perf_counter() - started_at:.2f} s")


if __name__ == "__main__":
    main()
