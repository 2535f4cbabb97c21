"""The service's own errors, and the one JSON shape in which every error is sent."""

from pydantic import BaseModel, Field

from sircplus.errors import SircplusError

RETRY_AFTER_SECONDS = 1


class UnauthorizedError(SircplusError):
    code = "unauthorized"
    status = 401


class NotFoundError(SircplusError):
    code = "not_found"
    status = 404


class MethodNotAllowedError(SircplusError):
    code = "method_not_allowed"
    status = 405


class UploadTimeoutError(SircplusError):
    code = "upload_timeout"
    status = 408


class BodyTooLargeError(SircplusError):
    code = "body_too_large"
    status = 413


class TooManyImagesError(SircplusError):
    code = "too_many_images"
    status = 413


class DisconnectedError(SircplusError):
    """Nobody receives this one; it is for the log and the counters."""

    code = "client_disconnected"
    status = 499


class OverloadedError(SircplusError):
    code = "overloaded"
    status = 503


class RequestTimeoutError(SircplusError):
    code = "timeout"
    status = 503


class EngineDownError(SircplusError):
    code = "engine_down"
    status = 503


class ErrorBody(BaseModel):
    error: str = Field(description="What went wrong, in words.")
    code: str = Field(description="A stable name for the kind of error.")
    request_id: str | None = None


def error_body(error: SircplusError, request_id: str) -> ErrorBody:
    return ErrorBody(error=str(error), code=error.code, request_id=request_id)


def error_codes() -> list[str]:
    """Every code that an answer can carry."""
    kinds, codes = [SircplusError], set()
    while kinds:
        kind = kinds.pop()
        codes.add(kind.code)
        kinds += kind.__subclasses__()
    return sorted(codes - {"bad_bundle", "device_unavailable"})
