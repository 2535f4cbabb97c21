"""LitServe, with worker processes and optional batching."""

from typing import Any

import litserve
import numpy as np
from fastapi import Request
from plain_model import CONFIG, Model, prepare


class Classifier(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.model = Model()

    def decode_request(self, request: Request) -> np.ndarray:
        return prepare(request["file"].file.read())

    def batch(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return inputs

    def predict(self, images: Any) -> Any:
        return (
            self.model.classify(images) if CONFIG["batch"] > 1 else self.model.classify([images])[0]
        )


if __name__ == "__main__":
    from starlette.formparsers import MultiPartParser

    # An upload that is spooled to disk cannot be passed to a worker process.
    MultiPartParser.spool_max_size = 1 << 30
    api = Classifier(max_batch_size=CONFIG["batch"], batch_timeout=0.002 * (CONFIG["batch"] > 1))
    server = litserve.LitServer(
        api, accelerator="cpu", workers_per_device=CONFIG["workers"], timeout=False
    )
    server.run(
        host="127.0.0.1", port=CONFIG["port"], log_level="warning", generate_client_file=False
    )
