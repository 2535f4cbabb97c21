"""FastAPI with a batcher, around ONNX Runtime or PyTorch on a GPU.

Each worker has a listener of its own, so that the clients are spread evenly.
"""

import asyncio
import multiprocessing
import socket
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import numpy as np
import uvicorn
from fastapi import FastAPI, Request
from plain_model import CONFIG, Model, prepare

SIZES = (1, 2, 4, 8, 16, 32)  # both runtimes plan anew for a shape that they have not seen


class TorchModel(Model):
    def __init__(self) -> None:
        import torch
        import torchvision

        torch.set_num_threads(1)
        torch.backends.cudnn.benchmark = True
        self._torch = torch
        self._net = torchvision.models.resnet50().eval()
        self._net.to(CONFIG["device"], torch.half, memory_format=torch.channels_last)

    def logits(self, pixels: np.ndarray) -> np.ndarray:
        with self._torch.inference_mode():
            batch = self._torch.from_numpy(pixels).to(CONFIG["device"]).permute(0, 3, 1, 2)
            return self._net((batch.half() - 115) / 58).float().cpu().numpy()


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    loop, lane = asyncio.get_running_loop(), ThreadPoolExecutor(1)
    model = TorchModel() if CONFIG["server"] == "PyTorch" else Model()
    blank = np.zeros((*CONFIG["preprocessing"]["size"], 3), np.uint8)
    for size in SIZES:
        await loop.run_in_executor(lane, model.classify, [blank] * size)
    print('"Loaded the model"', flush=True)

    async def run_batches() -> None:
        while True:
            batch = [await waiting.get()]
            while len(batch) < SIZES[-1] and not waiting.empty():
                batch.append(waiting.get_nowait())
            images = [pixels for pixels, _ in batch]
            images += [blank] * (next(size for size in SIZES if size >= len(batch)) - len(batch))
            answers = await loop.run_in_executor(lane, model.classify, images)
            for (_, future), answer in zip(batch, answers, strict=False):
                future.set_result(answer)

    batcher = asyncio.create_task(run_batches())
    yield
    batcher.cancel()


app = FastAPI(lifespan=lifespan)
waiting: asyncio.Queue[tuple[np.ndarray, asyncio.Future[dict[str, float]]]] = asyncio.Queue()
decoders = ThreadPoolExecutor(CONFIG["threads"] + 1)


@app.post("/predict")
async def predict(request: Request) -> dict[str, float]:
    loop = asyncio.get_running_loop()
    pixels = await loop.run_in_executor(decoders, prepare, await request.body())
    answer = loop.create_future()
    waiting.put_nowait((pixels, answer))
    return await answer


def serve() -> None:
    listener = socket.create_server(("127.0.0.1", CONFIG["port"]), reuse_port=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


if __name__ == "__main__":
    for _ in range(CONFIG["workers"] - 1):
        multiprocessing.get_context("spawn").Process(target=serve).start()
    serve()
