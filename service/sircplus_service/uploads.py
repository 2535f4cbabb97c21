"""Taking images out of a request's body: raw bytes, a multipart form, or base64 in JSON."""

import base64
import binascii
import sys
from collections.abc import AsyncGenerator
from typing import TypeVar

from pydantic import BaseModel, Field, ValidationError
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from sircplus.errors import ImageError, UsageError, describe
from sircplus.images.decoding import format_of
from sircplus_service.errors import TooManyImagesError
from sircplus_service.pipeline import Upload

Model = TypeVar("Model", bound=BaseModel)

_BASE64 = "An image file in base64. Line breaks and a `data:` prefix are allowed."
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class ImageRequest(BaseModel):
    image: str = Field(description=_BASE64)


class BatchRequest(BaseModel):
    images: list[str] = Field(min_length=1, description=_BASE64)


class _InMemoryParser(MultiPartParser):
    spool_max_size = sys.maxsize  # the body is in memory already, and no image may reach the disk


async def unpack_images(headers: Headers, body: bytes, *, batch: bool, limit: int) -> list[Upload]:
    """The content decides, since clients often send a Content-Type that they never chose."""
    if format_of(body) is None:
        if headers.get("content-type", "").lower().startswith("multipart/form-data"):
            files = await _from_form(headers, body, limit)
            if len(files) > 1 and not batch:
                raise UsageError("This route takes one image. Send several to /v1/predict/batch.")
            return files
        if body[:64].lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"["):
            if batch:
                return list(map(from_base64, parse_json(BatchRequest, body).images[: limit + 1]))
            return [from_base64(parse_json(ImageRequest, body).image)]
        if batch:
            raise UsageError(
                'Send the images as multipart files, or as JSON: {"images": [base64]}.'
            )
    return [body]


def parse_json(model: type[Model], body: bytes) -> Model:
    try:
        return model.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise UsageError(f"The JSON is not valid here: {describe(error)}.") from None


def from_base64(text: str) -> Upload:
    if text[:8].lower().startswith(("http://", "https://")):
        return ImageError("The service does not fetch URLs. Send the image itself, in base64.")
    if text[:16].lstrip().lower().startswith("data:"):
        text = text.partition(",")[2]
    digits = text.encode(errors="replace").translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error:
        return ImageError("The image is not valid base64.")


async def _from_form(headers: Headers, body: bytes, limit: int) -> list[Upload]:
    async def whole_body() -> AsyncGenerator[bytes, None]:
        yield body

    try:
        form = await _InMemoryParser(headers, whole_body(), max_files=limit + 1).parse()
    except (MultiPartException, ValueError, LookupError) as error:
        if "Too many files" in str(error):
            raise TooManyImagesError(
                f"The request has more than {limit} images, which is the limit (max-batch-images)."
            ) from None
        raise UsageError(f"The multipart form cannot be read: {error}") from None
    files = [value for _, value in form.multi_items() if isinstance(value, UploadFile)]
    images: list[Upload] = [await file.read() for file in files]
    await form.close()
    if not images:
        raise UsageError("The form holds no file. With curl, write -F file=@photo.jpg, with the @.")
    return images
