import base64
import http.client
import io
import json
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.load import build_request
from tests.support.processes import Server, wait_until


def encoded(picture, kind="PNG"):
    file = io.BytesIO()
    picture.save(file, kind)
    return file.getvalue()


def noise(side):
    """A PNG of about 3 × side² bytes."""
    return encoded(
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 3), "u1"))
    )


def blank(side):
    return encoded(Image.new("RGB", (side, side), "grey"))


def as_base64(content):
    return base64.b64encode(content).decode()


def assert_error(response, status, code, naming=""):
    body = response.json()
    assert (response.status_code, body.get("code")) == (status, code), body
    assert naming in body["error"]
    assert body["request_id"] == response.headers["x-request-id"]
    assert ("retry-after" in response.headers) == (status == 503)


class Wire:
    """A client that sends just the bytes that it is given, and reads its answer when asked."""

    def __init__(self, server, content):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=30)
        self.socket.sendall(content)

    @classmethod
    def predicting(cls, server, image):
        return cls(server, build_request("/v1/predict", image))

    def answer(self):
        with self.socket:
            response = http.client.HTTPResponse(self.socket)
            response.begin()
            return response.status, json.loads(response.read())


class FaultyServer(Server):
    """The service under faulty_engine.py, on one lane so that one held image blocks the rest."""

    def __init__(self, bundle, folder, *arguments):
        self.faults = folder
        command = [sys.executable, str(Path(__file__).with_name("faulty_engine.py"))]
        super().__init__(
            bundle, "--threads", 1, *arguments, env={"FAULTS": str(folder)}, command=command
        )

    @contextmanager
    def fault(self, name):
        for record in ("batches", "decoding"):
            (self.faults / record).write_text("")
        (self.faults / name).touch()
        try:
            yield
        finally:
            (self.faults / name).unlink()

    @property
    def batches(self):
        return [int(size) for size in (self.faults / "batches").read_text().split()]

    @property
    def decodes(self):
        return len((self.faults / "decoding").read_text().split())

    def occupy(self, image):
        """Under `hold`: a request that has reached the engine."""
        wire = Wire.predicting(self, image)
        wait_until(lambda: self.batches)
        return wire

    def queue(self, images):
        """Under `hold`: requests that are decoded and wait for the engine."""
        wires = []
        for image in images:
            before = self._decodes()
            wires.append(Wire.predicting(self, image))
            wait_until(lambda before=before: self._decodes() > before, interval=0.005)
        return wires

    def _decodes(self):
        return self.metric("sircplus_stage_seconds_count", stage="decode")
