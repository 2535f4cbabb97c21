"""The one JSON shape in which every error is sent, whoever raised it."""

from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from sircplus.errors import SircplusError, UsageError, describe
from sircplus_service import errors

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_KINDS = {
    404: errors.NotFoundError,
    405: errors.MethodNotAllowedError,
    408: errors.UploadTimeoutError,
    413: errors.BodyTooLargeError,
}
_MEANINGS = {
    401: "The API key is missing or wrong.",
    404: "The path names no model or id.",
    408: "The upload took too long.",
    413: "The body, an image or the batch is over its limit.",
    415: "Not a supported image format.",
    422: "A malformed request, a damaged image or a label of no class.",
    500: "The inference failed, or its output is not finite.",
    503: "Overloaded, or the engine or review folder fails. Try again after `Retry-After` seconds.",
}


class ErrorBody(BaseModel):
    error: str = Field(description="What went wrong, in words.")
    code: str = Field(description="A stable name for the kind of error.")
    request_id: str | None = None


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """The OpenAPI `responses` of a route that can fail with these statuses."""
    return {status: {"model": ErrorBody, "description": _MEANINGS[status]} for status in statuses}


PREDICTION_ERRORS = documented(401, 408, 413, 415, 422, 500, 503)


def error_body(request: Request, error: SircplusError) -> ErrorBody:
    """The error's JSON, for a whole request or for one image of a batch."""
    return ErrorBody(error=str(error), code=error.code, request_id=request.state.request_id)


async def error_response(request: Request, error: SircplusError) -> Response:
    """The response to an error. Its code is noted for the request's log line and counters."""
    request.state.log["code"] = error.code
    body = error_body(request, error).model_dump_json()
    return Response(body, error.status, _HEADERS.get(error.status), "application/json")


async def _refused_by_fastapi(request: Request, error: HTTPException) -> Response:
    kind = _KINDS.get(error.status_code, UsageError)
    response = await error_response(request, kind(f"{error.detail}. /docs lists the routes."))
    response.headers.update(error.headers or {})
    return response


async def _invalid(request: Request, error: Any) -> Response:
    return await error_response(request, UsageError(f"Invalid request: {describe(error)}."))


async def _client_left(request: Request, _: ClientDisconnect) -> Response:
    return await error_response(request, errors.DisconnectedError("The client left."))


HANDLERS: dict[Any, Any] = {
    ClientDisconnect: _client_left,
    SircplusError: error_response,
    HTTPException: _refused_by_fastapi,
    RequestValidationError: _invalid,
}
