"""The second half of the demo: the real service, its answers over HTTP, and the review loop."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from sircplus.errors import SircplusError
from sircplus.prediction import Prediction
from sircplus_calibration import audit, compare, recalibrate
from sircplus_calibration.demo.digits import NEW_CLASS, SAMPLE_KINDS, write_new_class
from sircplus_calibration.evaluation.results import interval, percent
from sircplus_calibration.publishing import publish
from sircplus_cli.output.terminal import result_console

_TITLES = ("Clean digits", "Hard digits", "Not digits")
_USUAL_PORT = 8080
_PATIENCE_SECONDS = 60
# The service is on this machine, so a proxy from the environment must not be used.
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def give_tour(folder: Path, port: int | None, *, keep_serving: bool) -> None:
    """Serve the demo's bundle, show its answers to a few images, and teach it a new class."""
    console, port = result_console(), port or _free_port()
    url, key = f"http://127.0.0.1:{port}", secrets.token_hex(8)
    with tempfile.TemporaryDirectory() as work, _service(folder, Path(work), port, key) as process:
        table = Table("", "Image", "Decision", "Reason", "Prediction", "Confidence", box=box.SIMPLE)
        for title, kind in zip(_TITLES, SAMPLE_KINDS, strict=True):
            for row, path in enumerate(sorted((folder / "samples" / kind).iterdir())):
                answer = _predict(url, path)
                table.add_row(
                    "" if row else title,
                    path.stem,
                    Text(answer.decision, "green" if answer.accepted else "yellow"),
                    answer.reason,
                    f"{answer.prediction.label} ({answer.prediction.probability:.0%})",
                    f"{answer.confidence:.2f}",
                )
            table.add_section()
        console.print(f"\nAnswers from POST {url}/v1/predict (threshold {answer.threshold:.2f})")
        console.print(table)
        for line in _close_the_loop(folder, Path(work), url, key):
            console.print(line, soft_wrap=True)
        if keep_serving:
            console.print(f"\nTry it at {url}/ or with:", soft_wrap=True)
            console.print(f"  curl --data-binary @{path} {url}/v1/predict", soft_wrap=True)
            console.print(
                f"Label what you sent at {url}/review, with the key {key}.", soft_wrap=True
            )
            console.print("Ctrl-C stops the service.")
            with suppress(KeyboardInterrupt):
                process.wait()


def _close_the_loop(folder: Path, work: Path, url: str, key: str) -> Iterator[str]:
    """Label the traffic, audit, recalibrate, compare and reload. Yields a line for each step."""
    bundle, review, traffic, test = folder / "bundle", work / "review", work / "a", work / "b"
    write_new_class(folder, traffic, test)
    labels = {path: path.parent.name for path in sorted(traffic.glob("id/*/*"))}
    images = [*labels, *sorted(traffic.glob("ood/*"))]
    truth = {_predict(url, path).prediction_id: labels.get(path) for path in images}
    yield f"The review loop. A new class joins the traffic: {NEW_CLASS}."

    _wait_until(lambda: truth.keys() <= {path.stem for path in review.glob("*ed/*.json")})
    for prediction_id, label in truth.items():
        address = f"{url}/review/labels/{prediction_id}"
        body = json.dumps({"label": label}).encode()
        request = urllib.request.Request(address, body, {"X-API-Key": key}, method="PUT")
        _open(request, timeout=_PATIENCE_SECONDS).close()
    error = audit(review).accepted_error
    yield (
        f"  audit        {len(truth)} images are labelled. Of the accepted answers, "
        f"{percent(error)} {interval(error)} are wrong."
    )

    new = recalibrate(bundle, review=review, out=work / "new", name="taught", cache=None)
    yield f"  recalibrate  The bundle learns {new.manifest.counts.outliers} images of no class."
    found = compare(bundle, work / "new", id=test / "id", ood=test / "ood", cache=None).figures
    unknown, recall = found["unknown_accepted"], found["recall"]
    assert unknown is not None
    assert recall is not None
    yield (
        f"  compare      On other images, {percent(unknown.new)} of the new class is accepted, "
        f"from {percent(unknown.old)}. Recall is {percent(recall.new)}, from {percent(recall.old)}."
    )

    publish(new, bundle)
    _wait_until(lambda: _ask(f"{url}/v1/model")["bundle_id"] == new.manifest.id)
    yield f"  serve        The service has loaded bundle {new.manifest.id}, with no restart."


def _ask(url: str, body: bytes | None = None) -> dict[str, object]:
    with _open(url, body, timeout=_PATIENCE_SECONDS) as response:
        return dict(json.load(response))


def _predict(url: str, image: Path) -> Prediction:
    return Prediction.model_validate(_ask(f"{url}/v1/predict", image.read_bytes()))


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise SircplusError(
                "The demo's service is stuck. Its folder's service.log may say why."
            )
        time.sleep(0.1)


def _free_port() -> int:
    with suppress(OSError), socket.create_server(("127.0.0.1", _USUAL_PORT)):
        return _USUAL_PORT
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def _service(folder: Path, work: Path, port: int, key: str) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "sircplus_cli", "serve", str(folder / "bundle")]
    command += [f"--review-folder={work / 'review'}", "--review-accepted=1", "--review-rejected=1"]
    # Settings meant for a real service, such as its host or keys, do not apply to the demo.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SIRCPLUS_")}
    environment |= {"SIRCPLUS_PORT": str(port), "SIRCPLUS_SAMPLES": str(folder / "samples")}
    environment["SIRCPLUS_REVIEW_KEYS"] = key
    log = folder / "service.log"
    with log.open("wb") as sink, subprocess.Popen(command, env=environment, stderr=sink) as process:
        try:
            while b'"Serving"' not in log.read_bytes():
                if process.poll() is not None:
                    raise SircplusError(log.read_text().removeprefix("Error: "))
                time.sleep(0.1)
            yield process
        finally:
            process.terminate()
