"""`/v1/feedback`: labels that callers volunteer."""

import asyncio
import difflib
from typing import Annotated

from fastapi import APIRouter, Path, Request
from pydantic import BaseModel, ConfigDict, Field

from sircplus.errors import UsageError
from sircplus.names import ClassName, composed
from sircplus.review.folder import Label
from sircplus.review.layout import ID_PATTERN
from sircplus_service.http.error_responses import documented
from sircplus_service.http.json_images import parse_json
from sircplus_service.service import Service, service_of

PredictionId = Annotated[str, Path(pattern=ID_PATTERN)]

router = APIRouter(
    prefix="/v1/feedback", tags=["Feedback"], responses=documented(401, 408, 413, 422, 503)
)


class GivenLabel(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    label: ClassName | None = Field(description="A class's name, or null for none of the classes.")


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
    # Not FastAPI's own parsing, which refuses the Content-Type that `curl -d` sends.
    service, given = service_of(request), parse_json(Feedback, await request.body())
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


@router.delete("/{prediction_id}", status_code=204, responses=documented(404))
def withdraw_feedback(request: Request, prediction_id: PredictionId) -> None:
    """Take a label back."""
    if review := service_of(request).review:
        review.labels.remove(prediction_id, volunteered=True)


def check_label(service: Service, label: str | None) -> None:
    """Refuse a name that is no class, which would otherwise count as the model's mistake."""
    classes = service.bundle.classifier.manifest.classes
    if label is None or label in map(composed, classes):
        return
    if not (service.review and service.review.knows_class(label)):
        nearest = difflib.get_close_matches(label[:80], classes, n=1)
        hint = f"The nearest is {nearest[0]!r}" if nearest else "/v1/model lists them"
        raise UsageError(
            f"The label is not the name of a class. {hint}. For none of the classes, send null."
        )
