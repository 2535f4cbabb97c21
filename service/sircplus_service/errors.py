"""The service's own errors."""

from sircplus.errors import SircplusError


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
    """The client left. Nobody receives this error; it is for the log and the counters."""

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


class ReviewFolderError(SircplusError):
    code = "review_folder_failed"
    status = 503


def error_codes() -> list[str]:
    """Every code that an answer can carry."""
    kinds, codes = [SircplusError], set()
    while kinds:
        kind = kinds.pop()
        codes.add(kind.code)
        kinds += kind.__subclasses__()
    return sorted(codes - {"bad_bundle", "device_unavailable"})
