"""The real command and the real service, as separate processes."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [sys.executable, "-m", "sircplus_cli"]


def sircplus(*arguments, check=True, **options):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert not check or result.returncode == 0, result.stderr
    return result


def wait_until(condition, seconds=60, interval=0.05):
    """The deadline only keeps a broken test from hanging; it is not what is tested."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(interval)
    return value


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    """`sircplus serve` on a free loopback port. Use it in a `with` block."""

    def __init__(self, bundle, *arguments, env=None, command=COMMAND):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, "serve", str(bundle), "--port", "0", *map(str, arguments)],
            stderr=self._log,
            env=os.environ | (env or {}),
        )

    def __enter__(self):
        try:
            self.url = wait_until(self._announced_url)
            self.port = httpx.URL(self.url).port
            self.client = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
            self.client.get("/readyz").raise_for_status()
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.terminate()
        self.process.wait(30)
        self._log.close()

    @property
    def log_text(self):
        return Path(self._log.name).read_text()

    @property
    def log(self):
        """Every complete line, parsed: one that is not JSON fails the test."""
        return [json.loads(line) for line in self.log_text.split("\n")[:-1]]

    def predict(self, image, **options):
        content = image.read_bytes() if isinstance(image, Path) else image
        return self.client.post("/v1/predict", content=content, **options)

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels. There must be one."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.client.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert values, f"no sample {name} {labels}"
        return sum(values)

    def _announced_url(self):
        assert self.process.poll() is None, self.log_text
        return next((line["url"] for line in self.log if "url" in line), None)
