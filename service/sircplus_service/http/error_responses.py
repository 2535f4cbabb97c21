"""The one JSON shape in which every error is sent, whoever raised it."""

from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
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


class ErrorBody(BaseModel):
    error: str = Field(description="What went wrong, in words.")
    code: str = Field(description="A stable name for the kind of error.")
    request_id: str | None = None


def error_body(request: Request, error: SircplusError) -> ErrorBody:
    """For a whole request, or for one image of a batch."""
    return ErrorBody(error=str(error), code=error.code, request_id=request.state.request_id)


async def error_response(request: Request, error: SircplusError) -> Response:
    """Also notes the code for the request's log line and counters."""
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


HANDLERS: dict[Any, Any] = {
    SircplusError: error_response,
    HTTPException: _refused_by_fastapi,
    RequestValidationError: _invalid,
}
