"""Plain FastAPI: the blocking work goes to its thread pool."""

from functools import cache

import uvicorn
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from plain_model import CONFIG, Model, prepare

app = FastAPI()
model = cache(Model)


def classify(data: bytes) -> dict[str, float]:
    return model().classify([prepare(data)])[0]


@app.post("/predict")
async def predict(request: Request) -> dict[str, float]:
    return await run_in_threadpool(classify, await request.body())


if __name__ == "__main__":
    uvicorn.run(
        "fastapi_peer:app", port=CONFIG["port"], workers=CONFIG["workers"], log_level="warning"
    )
else:
    model()
