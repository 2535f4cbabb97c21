"""`/v1/feedback`: labels that callers volunteer."""

import asyncio
import difflib
import unicodedata
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Path, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from starlette.requests import ClientDisconnect

from sircplus.errors import UsageError, describe
from sircplus.review.folder import Label
from sircplus.review.layout import ID_PATTERN
from sircplus_service.errors import DisconnectedError, UploadTimeoutError
from sircplus_service.http.error_responses import ErrorBody
from sircplus_service.routes.predict import ERRORS
from sircplus_service.service import Service, service_of

Model = TypeVar("Model", bound=BaseModel)
PredictionId = Annotated[str, Path(pattern=ID_PATTERN)]

_ERRORS: dict[int | str, dict[str, Any]] = {
    401: ERRORS[401],
    408: ERRORS[408],
    413: {"model": ErrorBody, "description": "The body is over 64 KB."},
    422: {"model": ErrorBody, "description": "A malformed request, or a label of no class."},
    503: {"model": ErrorBody, "description": "The label could not be saved. Send it again."},
}
router = APIRouter(prefix="/v1/feedback", tags=["Feedback"], responses=_ERRORS)


class GivenLabel(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    label: str | None = Field(description="A class's name, or null for none of the classes.")

    @field_validator("label")
    @classmethod
    def _composed(cls, label: str | None) -> str | None:
        return label and unicodedata.normalize("NFC", label)


class Feedback(GivenLabel):
    prediction_id: str = Field(pattern=ID_PATTERN, description="From the answer.")


class Receipt(Feedback):
    image_stored: bool = Field(description="Whether the review folder holds this image.")
    label_stored: bool = Field(description="If not, the label was only counted.")


_BODY = {
    "required": True,
    "content": {"application/json": {"schema": Feedback.model_json_schema()}},
}


@router.post("", openapi_extra={"requestBody": _BODY})
async def feedback(request: Request) -> Receipt:
    """Say what an image really showed. A second label for an id corrects the first."""
    service, given = service_of(request), await read_json(request, Feedback)
    check_label(service, given.label)
    image_stored = label_stored = False
    if review := service.review:
        key, label = given.prediction_id, Label(given.label, volunteered=True)
        image_stored = await asyncio.to_thread(review.sampler.holds, key)
        label_stored = await asyncio.to_thread(
            review.labels.put, key, label, image_stored=image_stored
        )
    result = "with_image" if image_stored else "without_image" if label_stored else "only_counted"
    service.metrics.feedback.labels(result).inc()
    return Receipt(**vars(given), image_stored=image_stored, label_stored=label_stored)


@router.delete(
    "/{prediction_id}",
    status_code=204,
    responses={404: {"model": ErrorBody, "description": "The path holds no id."}},
)
def withdraw_feedback(request: Request, prediction_id: PredictionId) -> None:
    """Take a label back."""
    if review := service_of(request).review:
        review.labels.remove(prediction_id, volunteered=True)


async def read_json(request: Request, model: type[Model]) -> Model:
    """Whatever the Content-Type, since `curl -d` sends that of a form."""
    try:
        async with asyncio.timeout(service_of(request).settings.request_timeout):
            body = await request.body()
        return model.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise UsageError(f"The JSON is not valid here: {describe(error)}.") from None
    except TimeoutError:
        raise UploadTimeoutError("The body did not arrive within request-timeout.") from None
    except ClientDisconnect:
        raise DisconnectedError("The client left before its answer.") from None


def check_label(service: Service, label: str | None) -> None:
    """A misspelt class would count as a mistake of the model's."""
    classes = service.bundle.classifier.manifest.classes
    if label is None or label in classes:
        return
    if not (service.review and service.review.desk.knows_class(label)):
        nearest = difflib.get_close_matches(label[:80], classes, n=1)
        hint = f"The nearest is {nearest[0]!r}" if nearest else "/v1/model lists them"
        raise UsageError(
            f"The label is not the name of a class. {hint}. For none of the classes, send null."
        )
