"""The review loop from end to end, through the real service and commands.

Traffic is drawn from `val` and `outliers`. The images that the service keeps are labelled through
the review page's routes; then come `audit`, one `recalibrate`, `compare` and a reload. Only
`compare` sees `test` and `ood`. The service's own sampling is not seeded, so runs differ a little.
"""

import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from benchmarks.recipes import OWN_MODELS, sircplus
from benchmarks.workspace import SIRCPLUS, arguments, print_table

_REQUESTS, _UNKNOWN_SHARE, _BATCH = 2000, 0.2, 20
_KEPT = ("--review-accepted=0.2", "--review-rejected=0.5")
_KEY = "benchmark"
_PATIENCE = 120


def calibrated(task: str, method: str, given) -> Path:
    """Without outliers: the loop has to find those."""
    data, bundle = given.data / task, given.work / f"{task}-{method}"
    if not bundle.exists():
        model = [f"--model=timm:{OWN_MODELS[task]}", f"--checkpoint={data / 'model.safetensors'}"]
        options = ["--input-size=128", "--resize=146", f"--device={given.device}"]
        options += ["--second-opinion=auto"] * (method == "opinion")
        sets = [f"--train={data / 'train'}", f"--val={data / 'val'}"]
        sircplus("calibrate", *model, *options, *sets, f"--out={bundle}")
    return bundle


def wait_for(condition):
    deadline = time.monotonic() + _PATIENCE
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("The service did not get there.")
        time.sleep(0.2)
    return found


@contextmanager
def serving(folder: Path, device: str) -> Iterator[httpx.Client]:
    command = [*SIRCPLUS, "serve", folder / "served", "--port=0", f"--device={device}", *_KEPT]
    command.append(f"--review-folder={folder / 'review'}")
    log, environment = folder / "service.log", os.environ | {"SIRCPLUS_REVIEW_KEYS": _KEY}
    with log.open("w") as sink, subprocess.Popen(command, env=environment, stderr=sink) as process:
        try:
            wait_for(lambda: '"url"' in log.read_text())
            url = next(json.loads(line)["url"] for line in log.open() if '"url"' in line)
            with httpx.Client(base_url=url, timeout=_PATIENCE, trust_env=False) as client:
                yield client
        finally:
            process.terminate()


def send_traffic(client: httpx.Client, data: Path) -> tuple[dict[str, str | None], float]:
    """The truth for each prediction id, and the true error among the accepted answers."""
    known, unknown = (sorted((data / name).rglob("*.jpg")) for name in ("val", "outliers"))
    chance, truth, wrong = random.Random(0), {}, []
    for _ in range(_REQUESTS // _BATCH):
        pools = chance.choices([known, unknown], [1 - _UNKNOWN_SHARE, _UNKNOWN_SHARE], k=_BATCH)
        paths = list(map(chance.choice, pools))
        files = [("file", (path.name, path.read_bytes())) for path in paths]
        answers = client.post("/v1/predict/batch", files=files).raise_for_status().json()
        for path, pool, answer in zip(paths, pools, answers["results"], strict=True):
            truth[answer["prediction_id"]] = label = path.parent.name if pool is known else None
            if answer["decision"] == "accept":
                wrong.append(answer["prediction"]["label"] != label)
    return truth, sum(wrong) / len(wrong)


def label_all(client: httpx.Client, review: Path, truth: dict[str, str | None]) -> int:
    time.sleep(2)  # the last images are stored after their answers
    kept = [record.stem for record in review.glob("*ed/*.json")]
    for key in kept:
        sent = {"json": {"label": truth[key]}, "headers": {"X-API-Key": _KEY}}
        client.put(f"/review/labels/{key}", **sent).raise_for_status()
    return len(kept)


def story(task: str, method: str, given, folder: Path) -> list[object]:
    """One row of the table."""
    data, old, device = (
        given.data / task,
        calibrated(task, method, given),
        f"--device={given.device}",
    )
    review, served = folder / "review", shutil.copytree(old, folder / "served")
    with serving(folder, given.device) as client:
        truth, error = send_traffic(client, data)
        labels = label_all(client, review, truth)
        sircplus("audit", review, f"--json={folder / 'audit.json'}")
        start = time.monotonic()
        cold = f"--cache={folder / 'cache'}"
        sircplus("recalibrate", served, f"--review={review}", f"--out={served}", device, cold)
        seconds, new = time.monotonic() - start, json.loads((served / "manifest.json").read_text())
        wait_for(lambda: client.get("/v1/model").json()["bundle_id"] == new["id"])
    known, unknown = ("val", "outliers") if given.rehearse else ("test", "ood")
    results = [f"--{kind}={given.work / f'{task}-{method}.{kind}'}" for kind in ("json", "html")]
    sircplus(
        "compare", old, served, f"--id={data / known}", f"--ood={data / unknown}", *results, device
    )

    audited = json.loads((folder / "audit.json").read_text())["accepted_error"]
    figures = json.loads((given.work / f"{task}-{method}.json").read_text())["figures"]
    accepted, recall = figures["unknown_accepted"], figures["recall"]
    return [
        f"`{task}`, {method}",
        labels,
        f"{error:.1%}",
        "{value:.1%} ({low:.1%}–{high:.1%})".format(**audited),
        new["counts"]["outliers"],
        f"{seconds:.0f} s",
        "{old:.1%} → {new:.1%}".format(**accepted),
        "{low:+.1%} to {high:+.1%}".format(**accepted["difference"]),
        "{old:.1%} → {new:.1%}".format(**recall),
    ]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--tasks", nargs="+", default=["fruit", "steel"], choices=OWN_MODELS)
    parser.add_argument("--methods", nargs="+", default=["default"], choices=["default", "opinion"])
    parser.add_argument("--rehearse", action="store_true", help="keep `test` and `ood` unseen")
    given, rows = parser.parse_args(), []
    for task in given.tasks:
        for method in given.methods:
            with tempfile.TemporaryDirectory() as folder:
                rows.append(story(task, method, given, Path(folder)))
    header = ["Task", "Labels", "True error", "Audit", "Outliers learned", "`recalibrate`"]
    header += ["Unknown accepted", "Its change", "Recall"]
    print_table("The review loop", header, rows)


if __name__ == "__main__":
    main()
