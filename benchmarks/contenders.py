"""The servers that the benchmark compares, as processes on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import psutil

from benchmarks.load import HOST, build_request, closed_loop
from sircplus.bundle.reading import read_manifest

PEERS = Path(__file__).parent / "peers"
# The peers' own dependencies may conflict with ours.
PEER_ENVIRONMENT = Path(__file__).parent.parent / ".venv-peers"

_BOUNDARY = "benchmark-boundary"
_DISPOSITION = 'Content-Disposition: form-data; name="file"; filename="a.jpg"'
_START_SECONDS = 120


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


@dataclass
class Contender:
    """Once started it is paused, so that it takes no time from the others, except in `awake`."""

    name: str
    command: list[str]
    port: int
    path: str
    multipart: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    workers: int = 0  # how many must log that they have loaded
    start_seconds: float = 0.0

    def request(self, image: bytes) -> bytes:
        if not self.multipart:
            return build_request(self.path, image)
        head = f"--{_BOUNDARY}\r\n{_DISPOSITION}\r\n\r\n"
        body = head.encode() + image + f"\r\n--{_BOUNDARY}--\r\n".encode()
        return build_request(
            self.path, body, {"Content-Type": f"multipart/form-data; boundary={_BOUNDARY}"}
        )

    @contextmanager
    def running(self, image: bytes) -> Iterator["Contender"]:
        """Start-up lasts until the first right answer."""
        with tempfile.TemporaryFile("a+") as log, tempfile.TemporaryDirectory() as home:
            started = time.perf_counter()
            environment = os.environ | self.environment | {"BENTOML_HOME": home, "TMPDIR": home}
            process = subprocess.Popen(
                self.command, cwd=PEERS, env=environment, stdout=log, stderr=log
            )
            self._process = psutil.Process(process.pid)
            try:
                while (reply := closed_loop(self.port, [self.request(image)], 1)[0]).status != 200:
                    if process.poll() is not None or time.perf_counter() > started + _START_SECONDS:
                        log.seek(0)
                        sys.exit(f"{self.name} did not start: {reply}\n{log.read()[-3000:]}")
                while self._loaded(log) < self.workers:
                    if time.perf_counter() > started + _START_SECONDS:
                        sys.exit(f"Not all of {self.name}'s workers started.")
                    time.sleep(0.2)
                self.start_seconds = time.perf_counter() - started
                closed_loop(self.port, [self.request(image)], 8, seconds=2)
                self._signal(signal.SIGSTOP)
                yield self
            finally:
                self._signal(signal.SIGKILL)
                process.wait()

    @contextmanager
    def awake(self) -> Iterator[None]:
        self._signal(signal.SIGCONT)
        try:
            yield
        finally:
            self._signal(signal.SIGSTOP)

    @property
    def megabytes(self) -> float:
        return sum(process.memory_info().rss for process in self._family()) / 2**20

    @property
    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._family())

    @staticmethod
    def _loaded(log: IO[str]) -> int:
        log.seek(0)
        return log.read().count('"Loaded the ')

    def _family(self) -> list[psutil.Process]:
        if not self._process.is_running():
            return []
        return [self._process, *self._process.children(recursive=True)]

    def _signal(self, number: signal.Signals) -> None:
        for process in self._family():
            process.send_signal(number)


def ours(name: str, bundle: Path, device: str, *options: str) -> Contender:
    port = free_port()
    command = [sys.executable, "-m", "sircplus_cli", "serve", str(bundle.resolve())]
    return Contender(
        name, [*command, f"--port={port}", f"--device={device}", *options], port, "/v1/predict"
    )


@dataclass(frozen=True)
class Tuning:
    """One way to set up a peer."""

    server: str
    workers: int
    threads: int
    batch: int = 1

    def contender(
        self, bundle: Path, device: str, precision: str = "fp32", draft: bool = False
    ) -> Contender:
        manifest, port = read_manifest(bundle), free_port()
        config = vars(self) | {
            "graph": str(bundle.resolve() / manifest.stages[-1].variants[precision].graph),
            "preprocessing": manifest.preprocessing.model_dump(),
            "device": device,
            "port": port,
            "draft": draft,
        }
        environment = {"PEER_CONFIG": json.dumps(config), "BENTOML_DO_NOT_TRACK": "true"}
        if self.server in ("ONNX Runtime", "PyTorch"):  # these need nothing that we lack
            name = f"FastAPI, batcher, {self.server} {precision}, {self.workers} workers"
            command = [sys.executable, "batching_peer.py"]
            return Contender(name, command, port, "/predict", False, environment, self.workers)
        command = [str(peer_python()), f"{self.server.lower()}_peer.py"]
        if self.server == "BentoML":
            command[1:] = [
                "-m",
                "bentoml",
                "serve",
                "bentoml_peer:Classifier",
                f"--host={HOST}",
                f"--port={port}",
            ]
        name = f"{self.server} {precision}, {self.workers}×{self.threads}"
        name += f", batch {self.batch}" * (self.batch > 1) + ", Image.draft" * draft
        return Contender(name, command, port, "/predict", self.server != "FastAPI", environment)


def tunings(cores: int, device: str) -> list[Tuning]:
    """What their docs advise: a worker for each core, or one on all cores, batching if it can."""
    workers = cores if device == "cpu" else min(cores, 4)
    batch = 8 if device == "cpu" else 32
    return [
        tuning
        for server in ("FastAPI", "LitServe", "BentoML")
        for tuning in (
            Tuning(server, workers, 1),
            Tuning(server, 1, cores, 1 if server == "FastAPI" else batch),
        )
    ]


def peer_python() -> Path:
    python, installed = PEER_ENVIRONMENT / "bin/python", PEER_ENVIRONMENT / ".installed"
    if not installed.exists():
        subprocess.run([sys.executable, "-m", "venv", PEER_ENVIRONMENT], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "-r", PEERS / "requirements.txt"], check=True
        )
        installed.touch()
    return python
