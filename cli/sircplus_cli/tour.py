"""The second half of the demo: the real service, and its answers over HTTP."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from sircplus.errors import SircplusError
from sircplus.prediction import Prediction
from sircplus_calibration.demo.digits import SAMPLE_KINDS
from sircplus_cli.output.terminal import result_console

_TITLES = ("Clean digits", "Hard digits", "Not digits")
_USUAL_PORT = 8080
# The service is on this machine, so a proxy from the environment must not be used.
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def give_tour(folder: Path, port: int | None, *, keep_serving: bool) -> None:
    """Serve the demo's bundle, and show its answers to a few images."""
    console, port = result_console(), port or _free_port()
    url = f"http://127.0.0.1:{port}"
    with _service(folder, port) as process:
        table = Table("", "Image", "Decision", "Reason", "Prediction", "Confidence", box=box.SIMPLE)
        for title, kind in zip(_TITLES, SAMPLE_KINDS, strict=True):
            for row, path in enumerate(sorted((folder / "samples" / kind).iterdir())):
                with _open(f"{url}/v1/predict", path.read_bytes(), timeout=30) as response:
                    answer = Prediction.model_validate(json.load(response))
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
        if keep_serving:
            console.print(f"Try it at {url}/ or with:", soft_wrap=True)
            console.print(f"  curl --data-binary @{path} {url}/v1/predict", soft_wrap=True)
            console.print("Ctrl-C stops the service.")
            with suppress(KeyboardInterrupt):
                process.wait()


def _free_port() -> int:
    with suppress(OSError), socket.create_server(("127.0.0.1", _USUAL_PORT)):
        return _USUAL_PORT
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def _service(folder: Path, port: int) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "sircplus_cli", "serve", str(folder / "bundle")]
    # Settings meant for a real service, such as its host or keys, do not apply to the demo.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SIRCPLUS_")}
    environment |= {"SIRCPLUS_PORT": str(port), "SIRCPLUS_SAMPLES": str(folder / "samples")}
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
