"""Every feature of a fine-tuned ResNet-50's bundle, timed through the command, Python and HTTP."""

import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import httpx
import numpy as np

import sircplus_calibration
from benchmarks.batch_jobs import predict, rate_once_started
from benchmarks.contenders import Contender, ours
from benchmarks.load import build_request, closed_loop, per_second
from benchmarks.recalibration import label_all, send_traffic, serving
from benchmarks.serving import started, twelve_megapixels
from benchmarks.workspace import SIRCPLUS, Workspace, arguments, as_options, print_table
from sircplus import SelectiveClassifier
from sircplus.images.files import walk_images
from sircplus.process import claim_process

_ROUNDS, _SECONDS, _CLIENTS = 2, 2, 32
_BATCH, _LONE_IMAGES = 16, 32
_LARGE_IMAGES, _LARGE_COPIES = 48, 5


def features(data: Path) -> dict[str, dict[str, object]]:
    return {
        "Default": {},
        "`--outliers`": {"outliers": data / "outliers"},
        "`--cost-wrong 10`": {"cost_wrong": 10, "cost_review": 1},
        "`--fast-model auto`": {"fast_model": "auto"},
        "`--second-opinion auto`": {"second_opinion": "auto"},
        "Both of those": {"fast_model": "auto", "second_opinion": "auto"},
    }


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def timed_job(caches: Path, name: str, *paths: Path, **keywords: object) -> list[str]:
    """Its seconds as a command and in Python. Each has a cache of its own for each kind of job."""
    times = []
    for interface in ("command", "python"):
        cached = name not in ("retarget", "audit")
        given = keywords | ({"cache": caches / interface / name} if cached else {})
        command = [*SIRCPLUS, name, *map(str, paths), *as_options(given)]
        work = partial(subprocess.run, command, check=True, stdout=sys.stderr)
        if interface == "python":
            work = partial(getattr(sircplus_calibration, name), *paths, **given)
        times.append(f"{seconds(work):.1f}")
    return times


def jobs(space: Workspace, task: str, bundles: dict[str, Path], folder: Path) -> None:
    data, rows, device = space.data / task, [], {"device": space.device}
    job = partial(timed_job, folder / "caches")
    for name, keywords in features(data).items():
        times = job("calibrate", **space.inputs(task), **keywords, out=bundles[name])
        rows.append([f"`calibrate`: {name}", *times])
    plain, cascade = bundles["Default"], bundles["`--fast-model auto`"]
    (folder / "served").symlink_to(plain.resolve())
    review, out = folder / "review", folder / "out"
    sets = {"id": data / "test", "ood": data / "ood"}
    with serving(folder, space.device) as client:
        label_all(client, review, send_traffic(client, data)[0])
    rows += [
        ["`retarget`", *job("retarget", cascade, out=out, max_error=0.3)],
        ["`evaluate`", *job("evaluate", plain, **sets, **device)],
        ["`compare`", *job("compare", plain, cascade, **sets, **device)],
        ["`audit`", *job("audit", review)],
        ["`recalibrate`", *job("recalibrate", plain, review=review, out=out, **device)],
    ]
    print_table("Jobs, in seconds", ["Job", "Command", "Python"], rows)


def batch_request(images: list[bytes]) -> bytes:
    form = httpx.Request("POST", "/", files=[("file", image) for image in images])
    headers = {"Content-Type": form.headers["Content-Type"]}
    return build_request("/v1/predict/batch", form.read(), headers)


def over_http(server: Contender, images: list[bytes]) -> list[float]:
    singles = list(map(server.request, images))
    starts = range(0, len(images) - _BATCH + 1, _BATCH)
    batches = [batch_request(images[start : start + _BATCH]) for start in starts]
    with server.awake():
        crowd = closed_loop(server.port, singles, _CLIENTS, _SECONDS)
        batched = closed_loop(server.port, batches, 1, _SECONDS)
        lone = closed_loop(server.port, singles[:_LONE_IMAGES], 1)
    assert {reply.status for reply in crowd + batched + lone} == {200}
    mean_wait = 1000 * np.mean([reply.latency for reply in lone])
    return [per_second(crowd), _BATCH * per_second(batched), mean_wait]


def without_http(bundle: Path, device: str, folder: Path) -> list[float]:
    classifier = SelectiveClassifier.load(bundle, device=device)
    some = list(walk_images(folder))[:_LONE_IMAGES]
    return [
        predict(bundle, folder, f"--device={device}"),
        rate_once_started(1 for _ in classifier.predict_many(folder)),
        1000 * np.mean([seconds(partial(classifier.predict, path)) for path in some]),
    ]


def answers(bundles: dict[str, Path], device: str, images: list[bytes], folder: Path) -> None:
    """The features take turns, and each cell is the mean of its rounds."""
    (files := folder / "images").mkdir(parents=True)
    for number, image in enumerate(images):
        (files / f"{number:04}.jpg").write_bytes(image)
    field = [ours(name, bundle, device) for name, bundle in bundles.items()]
    review = f"--review-folder={folder / 'review'}"
    field.append(ours("`--review-folder`", bundles["Default"], device, review))
    found = defaultdict(list)
    with started(field, images[0]):
        for server in field * _ROUNDS:
            bundle = bundles.get(server.name)
            local = without_http(bundle, device, files) if bundle else [np.nan] * 3
            found[server.name].append(local + over_http(server, images))
    header = ["Feature", "`predict`", "`predict_many`", "Python, one: ms"]
    header += [f"HTTP, {_CLIENTS} at once", f"HTTP, batches of {_BATCH}", "HTTP, one: ms"]
    rows = [[name, *np.mean(rounds, axis=0).round(1)] for name, rounds in found.items()]
    size = np.mean(list(map(len, images))) / 1000
    print_table(f"JPEGs of {size:,.0f} kB, in images a second", header, rows)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--task", default="fruit")
    parser.add_argument("--answers-only", action="store_true", help="with the last run's bundles")
    given = parser.parse_args()
    claim_process()
    space, data = Workspace(given.data, given.work, given.device), given.data / given.task
    stem = f"{given.task}-{given.device}-feature"
    bundles = {name: given.work / f"{stem}-{at}" for at, name in enumerate(features(data))}
    paths = list(walk_images(data / "test"))
    random.Random(0).shuffle(paths)
    with tempfile.TemporaryDirectory() as scratch:
        if not given.answers_only:
            jobs(space, given.task, bundles, Path(scratch))
        answers(bundles, given.device, list(map(Path.read_bytes, paths)), Path(scratch, "small"))
        large = list(map(twelve_megapixels, paths[:_LARGE_IMAGES])) * _LARGE_COPIES
        answers(bundles, given.device, large, Path(scratch, "large"))


if __name__ == "__main__":
    main()
