"""The `/v1` API."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from sircplus.backends.base import Precision
from sircplus.bundle.manifest import Expected, Target
from sircplus.classifier import Outcome
from sircplus.errors import SircplusError
from sircplus.images.preprocessing import Preprocessing
from sircplus.prediction import Prediction
from sircplus_service.http.error_responses import (
    PREDICTION_ERRORS,
    ErrorBody,
    documented,
    error_body,
)
from sircplus_service.http.uploads import BatchRequest, ImageRequest, unpack_images
from sircplus_service.routes.answering import answer
from sircplus_service.service import service_of

router = APIRouter(prefix="/v1", tags=["Predictions"])

_FILE = {"type": "string", "format": "binary"}
_GREY = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg=="
)


class BatchAnswer(BaseModel):
    results: list[Prediction | ErrorBody] = Field(description="One for each image, in order.")


class StageDescription(BaseModel):
    model: str
    precision: Precision
    recipe: str
    scores: list[str]


class ModelDescription(BaseModel):
    bundle_id: str
    name: str = Field(description="From `--name`; empty if none was given.")
    note: str = Field(description="From `--note`; empty if none was given.")
    created: str
    classes: list[str]
    target: Target
    threshold: float
    threshold_percentile: float = Field(description="Where the threshold lies, as a `percentile`.")
    expected_rejection_rate: float
    expected: Expected
    device: str = Field(description="`cpu` or `cuda`.")
    gpu_problem: str | None = Field(
        description="Why this machine's GPU is not used, if it has one."
    )
    precision: Precision
    stages: list[StageDescription]
    preprocessing: Preprocessing


def _body(
    json_model: type[BaseModel], file: dict[str, Any], example: object, **others: Any
) -> dict[str, Any]:
    """The OpenAPI description of a body, which FastAPI cannot infer: the routes read their own."""
    form = {"type": "object", "properties": {"file": file}, "required": ["file"]}
    # Swagger UI takes a form that differs from its example as edited, and keeps it as the JSON.
    blank = {"example": {"file": ""}} if file is _FILE else {}
    content = {
        "multipart/form-data": {"schema": form, **blank},
        "application/json": {"schema": json_model.model_json_schema(), "example": example},
    }
    return {"requestBody": {"required": True, "content": content | others}}


@router.post(
    "/predict",
    response_model=Prediction,
    responses=PREDICTION_ERRORS,
    openapi_extra=_body(
        ImageRequest, _FILE, {"image": _GREY}, **{"application/octet-stream": {"schema": _FILE}}
    ),
)
async def predict(request: Request) -> Response:
    """Classify one image. A rejection is an answer, so its status is 200."""
    (outcome,) = await _answer(request, batch=False)
    assert isinstance(outcome, Prediction)
    return Response(outcome.model_dump_json(), media_type="application/json")


@router.post(
    "/predict/batch",
    response_model=BatchAnswer,
    responses=PREDICTION_ERRORS,
    openapi_extra=_body(BatchRequest, {"type": "array", "items": _FILE}, {"images": [_GREY]}),
)
async def predict_batch(request: Request) -> Response:
    """Classify several images. One that fails gets an error in its place, and harms no other."""
    results = [
        error_body(request, outcome) if isinstance(outcome, SircplusError) else outcome
        for outcome in await _answer(request, batch=True)
    ]
    return Response(BatchAnswer(results=results).model_dump_json(), media_type="application/json")


@router.get("/model", responses=documented(401))
async def model(request: Request) -> ModelDescription:
    """The bundle that is served now, and the device that runs it."""
    classifier = service_of(request).bundle.classifier
    manifest, point = classifier.manifest, classifier.point
    return ModelDescription(
        bundle_id=manifest.id,
        name=manifest.name,
        note=manifest.note,
        created=manifest.provenance.created,
        classes=list(manifest.classes),
        target=manifest.target,
        threshold=point.threshold,
        threshold_percentile=classifier.percentiles.correct_confidence.share_below(point.threshold),
        expected_rejection_rate=point.expected.rejection_rate.value,
        expected=point.expected,
        device=classifier.backend.name,
        gpu_problem=classifier.backend.gpu_problem,
        precision=classifier.precision,
        stages=[
            StageDescription(
                model=stage.model,
                precision=precision,
                recipe=str(stage.variants[precision].recipe),
                scores=stage.variants[precision].recipe.score_names,
            )
            for stage, precision in zip(manifest.stages, point.precisions, strict=True)
        ],
        preprocessing=manifest.preprocessing,
    )


async def _answer(request: Request, *, batch: bool) -> list[Outcome]:
    limit = service_of(request).predictor.max_images
    unpack = partial(unpack_images, request.headers, batch=batch, limit=limit)
    return await answer(request, unpack, fewest=(2 if batch else 1,), partial=batch)
