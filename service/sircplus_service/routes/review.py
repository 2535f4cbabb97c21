"""The routes behind the page at `/review`. They show stored images, so they need a review key."""

import asyncio
from contextlib import suppress

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ValidationError

from sircplus.names import ClassName
from sircplus.review.folder import Label, StoredImage
from sircplus.review.layout import Decision
from sircplus_service.errors import NotFoundError
from sircplus_service.http.json_images import parse_json
from sircplus_service.review.queue import ReviewQueue
from sircplus_service.routes.feedback import GivenLabel, PredictionId, check_label
from sircplus_service.routes.page import picture_response
from sircplus_service.service import service_of

router = APIRouter(prefix="/review", include_in_schema=False)

_AT_ONCE, _SIDE = 10, 1280
_GONE = "The review folder has no such image."


class Task(BaseModel):
    """An image to label, without the decision, probabilities or a caller's label, which would
    sway a reviewer."""

    prediction_id: str
    bundle_id: str
    likeliest: list[ClassName]


class Tasks(BaseModel):
    images: list[Task]
    classes: dict[str, tuple[str, ...]]
    waiting: int


@router.get("/images")
def next_images(request: Request, response: Response, decision: Decision | None = None) -> Tasks:
    """Some images without a reviewer's label, in random order, and their bundles' classes."""
    queue = _queue_of(request)
    images, waiting = queue.next_images(decision, _AT_ONCE)
    tasks = []
    for image in images:
        with suppress(FileNotFoundError, ValidationError):  # moved or changed since it was read
            likeliest = list(dict.fromkeys(each.label for each in image.answer().top_k))
            key, bundle_id = image.prediction_id, image.bundle_id
            tasks.append(Task(prediction_id=key, bundle_id=bundle_id, likeliest=likeliest))
    response.headers["Cache-Control"] = "no-store"
    classes = {task.bundle_id: queue.classes_of(task.bundle_id) for task in tasks}
    return Tasks(images=tasks, classes=classes, waiting=waiting)


@router.get("/images/{prediction_id}")
async def picture(request: Request, prediction_id: PredictionId) -> Response:
    """The stored image, decoded here so that every format shows as the model saw it."""
    if (path := (await _stored(request, prediction_id)).path) is None:
        raise NotFoundError(_GONE)
    try:
        file = await asyncio.to_thread(path.read_bytes)
    except FileNotFoundError:
        raise NotFoundError(_GONE) from None
    return picture_response(await service_of(request).predictor.preview(file, _SIDE))


@router.put("/labels/{prediction_id}", status_code=204)
async def put_label(request: Request, prediction_id: PredictionId) -> None:
    """Store a reviewer's label. The answer comes once it is on the disk."""
    name = parse_json(GivenLabel, await request.body()).label
    image = await _stored(request, prediction_id)
    if name != image.predicted:
        check_label(service_of(request), name)
    await asyncio.to_thread(_queue_of(request).labels.put, prediction_id, Label(name))


@router.delete("/labels/{prediction_id}", status_code=204)
def remove_label(request: Request, prediction_id: PredictionId) -> None:
    """Undo a reviewer's label, so that the image waits again."""
    _queue_of(request).labels.remove(prediction_id, volunteered=False)


def _queue_of(request: Request) -> ReviewQueue:
    review = service_of(request).review
    assert review  # the settings allow no review key without a folder
    return review


async def _stored(request: Request, prediction_id: str) -> StoredImage:
    if (image := await asyncio.to_thread(_queue_of(request).find, prediction_id)) is None:
        raise NotFoundError(_GONE)
    return image
