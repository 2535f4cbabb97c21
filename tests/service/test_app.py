"""The application is an ordinary FastAPI one, around a predictor that knows nothing of HTTP."""

import asyncio
import subprocess
import sys

import pytest
from fastapi.testclient import TestClient
from pydantic import BaseModel

from sircplus.backends.choice import open_backend
from sircplus_service.app import create_app
from sircplus_service.routes import open_inference, operations, predict
from sircplus_service.service import Service
from sircplus_service.settings import Settings
from tests.service.helpers import assert_error

WEB = {"fastapi", "starlette", "uvicorn", "sircplus_service.http", "sircplus_service.routes"}


class Note(BaseModel):
    stars: int


@pytest.fixture
def service(bundle):
    return Service(Settings(bundle=bundle, api_keys="key"), open_backend("cpu", 1))


def test_a_middleware_sees_predictions_and_their_errors(service, image):
    app, seen = create_app(service), []

    @app.middleware("http")
    async def watch(request, call_next):
        response = await call_next(request)
        seen.append((request.url.path, response.status_code))
        return response

    with TestClient(app, headers={"X-API-Key": "key"}) as client:
        assert client.post("/v1/predict", content=image).json()["decision"] == "accept"
        client.post("/v1/predict/batch", files={"file": image})
        client.post("/v1/predict", content=b"text")
    assert seen == [("/v1/predict", 200), ("/v1/predict/batch", 200), ("/v1/predict", 415)]


@pytest.mark.parametrize("module", [predict, open_inference, operations])
def test_a_route_with_a_pydantic_body_works_on_any_router(service, module, monkeypatch):
    router = module.router
    monkeypatch.setattr(router, "routes", list(router.routes))

    @router.post("/notes")
    def note(body: Note) -> float:
        return 6 / body.stars

    path = f"{router.prefix}/notes"
    with TestClient(create_app(service), headers={"X-API-Key": "key"}) as client:
        assert client.post(path, json={"stars": 3}).json() == 2
        assert_error(client.post(path, json={"stars": "x"}), 422, "invalid_request", "body.stars")
        for text in (b"{", b"\xff"):
            response = client.post(path, content=text, headers={"content-type": "application/json"})
            assert_error(response, 422, "invalid_request")
        assert_error(client.post(path, json={"stars": "x" * 70_000}), 413, "body_too_large")
        assert_error(client.post(path, json={"stars": 0}), 500, "internal_error")
        status = client.post(path, json={"stars": 3}, headers={"X-API-Key": "no"}).status_code
        assert status == (200 if module is operations else 401)


def test_the_predictor_answers_without_a_request(service, image):
    async def run():
        async with service.running():
            return await service.predictor.predict([image, b"text"])

    answer, error = asyncio.run(run())
    assert (answer.decision, error.code) == ("accept", "unsupported_format")


def test_neither_inference_nor_the_supervisor_imports_anything_of_http():
    program = (
        "import sys, sircplus_service.inference.health, sircplus_service.server;print(*sys.modules)"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "sircplus_service.inference.predictor" in modules
    assert not modules & WEB
