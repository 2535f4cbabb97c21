"""The Open Inference Protocol over REST, as Triton's and KServe's clients speak it."""

from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request, Response

from sircplus.prediction import Prediction
from sircplus_service.errors import NotFoundError
from sircplus_service.http import open_inference_messages as messages
from sircplus_service.http.error_responses import PREDICTION_ERRORS, documented
from sircplus_service.inference.order import Upload
from sircplus_service.routes.answering import answer
from sircplus_service.service import service_of

MODEL_NAME = "sircplus"
MODEL_VERSION = "1"

_TAGS: list[Any] = ["Open Inference Protocol"]
_MODEL = "/models/{name}"
_VERSIONED = "/models/{name}/versions/{model_version}"
_INFERENCE_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/json": {"schema": messages.request_schema()}},
    }
}
_INFERENCE_ERRORS = PREDICTION_ERRORS | documented(404)

router = APIRouter(prefix="/v2", tags=_TAGS, responses=documented(401))
health_router = APIRouter(prefix="/v2", tags=_TAGS, responses=documented(503))


def _check_model(request: Request, name: str) -> None:
    asked = request.path_params.get("model_version", MODEL_VERSION)
    if name != MODEL_NAME or asked != MODEL_VERSION:
        raise NotFoundError(f"The only model is `{MODEL_NAME}`, version {MODEL_VERSION}.")


@health_router.get("/health/live", operation_id="server_live")
@health_router.get("/health/ready", operation_id="server_ready")
async def server_health(request: Request) -> dict[str, bool]:
    service_of(request).health.check()
    return {"live": True, "ready": True}  # clients disagree on which of the two they read


@health_router.get(f"{_MODEL}/ready", responses=documented(404))
@health_router.get(f"{_VERSIONED}/ready", include_in_schema=False)
async def model_ready(request: Request, name: str) -> dict[str, str | bool]:
    _check_model(request, name)
    service_of(request).health.check()
    return {"name": MODEL_NAME, "ready": True}


@router.get("")
async def server_metadata() -> dict[str, Any]:
    return {
        "name": "sircplus",
        "version": version("sircplus"),
        "extensions": ["binary_tensor_data"],
    }


@router.get(_MODEL, responses=documented(404))
@router.get(_VERSIONED, include_in_schema=False)
async def model_metadata(request: Request, name: str) -> dict[str, Any]:
    _check_model(request, name)
    return {
        "name": MODEL_NAME,
        "versions": [MODEL_VERSION],
        "platform": "onnxruntime_onnx",
        "inputs": [{"name": messages.INPUT_NAME, "datatype": "BYTES", "shape": [-1]}],
        "outputs": [
            {"name": output, "datatype": datatype, "shape": [-1]}
            for output, (datatype, _) in messages.OUTPUTS.items()
        ],
    }


@router.post(f"{_MODEL}/infer", responses=_INFERENCE_ERRORS, openapi_extra=_INFERENCE_BODY)
@router.post(f"{_VERSIONED}/infer", include_in_schema=False)
async def infer(request: Request, name: str) -> Response:
    """Image files in, as the BYTES tensor `image`. A tensor has no room for an error, so one bad
    image fails the request."""
    _check_model(request, name)
    limit = service_of(request).predictor.max_images
    message: messages.InferenceRequest

    def unpack(body: bytes) -> list[Upload]:
        nonlocal message
        length = request.headers.get(messages.HEADER_LENGTH)
        message, images = messages.read_request(body, length, limit)
        return images

    outcomes = await answer(request, unpack, fewest=(1, 2), partial=False)
    answers = [outcome for outcome in outcomes if isinstance(outcome, Prediction)]
    head = {
        "model_name": MODEL_NAME,
        "model_version": MODEL_VERSION,
        "id": message.id or request.state.request_id,
    }
    text, binary = messages.build_response(message, answers, head)
    if not binary:
        return Response(text, media_type="application/json")
    headers = {messages.HEADER_LENGTH: str(len(text))}
    return Response(text + binary, headers=headers, media_type="application/octet-stream")
