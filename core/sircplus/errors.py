"""Failures whose message is meant for the user. Each has a stable code and an HTTP status."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError


class SircplusError(Exception):
    """Base of every error that sircplus raises on purpose."""

    code = "internal_error"
    status = 500


class UsageError(SircplusError):
    """Options, data or a model that cannot be used as given."""

    code = "invalid_request"
    status = 422


class BundleError(SircplusError):
    code = "bad_bundle"


class DeviceError(SircplusError):
    code = "device_unavailable"


class InferenceError(SircplusError):
    code = "inference_failed"


class NonFiniteError(InferenceError):
    code = "non_finite_output"


class ImageError(SircplusError):
    """An image that cannot be read."""

    code = "bad_image"
    status = 422


class UnsupportedImageError(ImageError):
    code = "unsupported_format"
    status = 415


class ImageTooLargeError(ImageError):
    code = "image_too_large"
    status = 413


def describe(error: ValidationError) -> str:
    """Pydantic's findings on one line, without the offending values, which may be secret."""
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, finding["loc"])), finding["msg"]]))
        for finding in error.errors()[:3]
    ).replace("Value error, ", "")


def first_line(error: BaseException) -> str:
    """Of a library's message, which may run to pages."""
    return str(error).strip().partition("\n")[0]


def check_local(path: Path) -> None:
    """Refuse an address such as s3://bucket, which would otherwise become a folder named `s3:`."""
    if scheme := re.match(r"(?i)([a-z][a-z0-9+.-]+):(/|$)", path.as_posix()):
        raise UsageError(
            f"{scheme[1]}:// is an address, and sircplus reads and writes only local paths. Mount "
            "the bucket as a folder, or copy to and from it."
        )


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn the failed import of an optional dependency into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{purpose} needs the `{extra}` extra ({error.name} is not installed). "
            f"In a clone of sircplus, run: pip install '.[{extra}]'"
        ) from error
