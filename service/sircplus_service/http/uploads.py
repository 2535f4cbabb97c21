"""Taking images out of a request's body: raw bytes, a multipart form, or base64 in JSON."""

from collections.abc import Mapping

from pydantic import BaseModel, Field

from sircplus.errors import UsageError
from sircplus.images.decoding import format_of
from sircplus_service.http.forms import form_images
from sircplus_service.http.json_images import JsonImages
from sircplus_service.inference.order import Upload

_BASE64 = "An image file in base64. Line breaks and a `data:` prefix are allowed."


class ImageRequest(BaseModel):
    image: str = Field(description=_BASE64)


class BatchRequest(BaseModel):
    images: list[str] = Field(min_length=1, description=_BASE64)


def unpack_images(
    headers: Mapping[str, str], body: bytes, *, batch: bool, limit: int
) -> list[Upload]:
    """The content decides, since clients often send a Content-Type that they never chose.

    Reading stops soon after `limit` images: enough for the caller to see that there are too many.
    """
    if format_of(body) is None:
        if headers.get("content-type", "").lower().startswith("multipart/form-data"):
            files = form_images(headers["content-type"], body, limit)
            if len(files) > 1 and not batch:
                raise UsageError("This route takes one image. Send several to /v1/predict/batch.")
            return files
        if body[:64].lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"["):
            if batch:
                several = JsonImages(BatchRequest, body, limit)
                return list(map(several.image, several.message.images[: limit + 1]))
            one = JsonImages(ImageRequest, body, limit)
            return [one.image(one.message.image)]
        if batch:
            raise UsageError(
                'Send the images as multipart files, or as JSON: {"images": [base64]}.'
            )
    return [body]
