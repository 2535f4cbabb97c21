"""What every peer serves: Pillow and ONNX Runtime as they are usually put together."""

import io
import json
import os
from typing import Any

import numpy as np
from PIL import Image

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort

# graph, preprocessing, device, port, workers, threads, batch and draft, from the benchmark.
CONFIG: dict[str, Any] = json.loads(os.environ["PEER_CONFIG"])


def prepare(data: bytes) -> np.ndarray:
    settings = CONFIG["preprocessing"]
    side, shorter = settings["size"][0], settings["resize"][0]
    image = Image.open(io.BytesIO(data))
    if CONFIG["draft"]:
        image.draft("RGB", (shorter, shorter))
    image = image.convert("RGB" if settings["channels"] == 3 else "L")
    width, height = (length * shorter // min(image.size) for length in image.size)
    image = image.resize((width, height), Image.Resampling[settings["interpolation"].upper()])
    left, top = round((width - side) / 2), round((height - side) / 2)
    return np.asarray(image.crop((left, top, left + side, top + side))).reshape(side, side, -1)


class Model:
    def __init__(self) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = CONFIG["threads"]
        provider, settings = "CPUExecutionProvider", {}
        if CONFIG["device"] == "cuda":
            ort.preload_dlls()
            provider = "CUDAExecutionProvider"
            settings = {"prefer_nhwc": 1, "cudnn_conv_algo_search": "HEURISTIC"}
        self._session = ort.InferenceSession(
            CONFIG["graph"], options, providers=[(provider, settings)]
        )
        if provider not in self._session.get_providers():
            raise RuntimeError(f"{provider} did not load")

    def logits(self, pixels: np.ndarray) -> np.ndarray:
        return self._session.run(["logits"], {"pixels": pixels})[0]

    def classify(self, images: list[np.ndarray]) -> list[dict[str, float]]:
        logits = self.logits(np.stack(images))
        totals = np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
        return [
            {"class_index": int(row.argmax()), "probability": float(1 / total)}
            for row, total in zip(logits, totals, strict=True)
        ]
