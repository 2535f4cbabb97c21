"""BentoML, with worker processes and optional adaptive batching."""

from pathlib import Path

import bentoml
from plain_model import CONFIG, Model, prepare


@bentoml.service(
    workers=CONFIG["workers"], traffic={"timeout": 300}, logging={"access": {"enabled": False}}
)
class Classifier:
    def __init__(self) -> None:
        self.model = Model()

    if CONFIG["batch"] > 1:

        @bentoml.api(batchable=True, max_batch_size=CONFIG["batch"], max_latency_ms=300_000)
        def predict(self, file: list[Path]) -> list[dict[str, float]]:
            return self.model.classify([prepare(path.read_bytes()) for path in file])

    else:

        @bentoml.api
        def predict(self, file: Path) -> dict[str, float]:
            return self.model.classify([prepare(file.read_bytes())])[0]
