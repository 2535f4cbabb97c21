"""Taking images out of a request's body: raw bytes, a multipart form, or base64 in JSON."""

import re
from collections.abc import Mapping

from pydantic import BaseModel, Field

from sircplus.errors import UnsupportedImageError, UsageError
from sircplus.images.decoding import format_of
from sircplus_service.http.forms import form_images
from sircplus_service.http.json_images import JsonImages
from sircplus_service.http.obstacles import obstacle
from sircplus_service.inference.order import Upload

_BASE64 = "An image file in base64. Line breaks and a `data:` prefix are allowed."
_BATCH = 'Send the images as multipart files, or as JSON: {"images": [base64]}.'
_FIRST_KEY = re.compile(rb'"(image|images|instances|inputs)"\s*:')
_V2 = "/v2/models/sircplus/infer"
_OTHER_MESSAGES = {
    (b"images", False): "Send several to /v1/predict/batch.",
    (b"image", True): "Send one to /v1/predict.",
    **{
        (key, batch): advice
        for batch in (False, True)
        for key, advice in {
            b"instances": f"`instances` is KServe's v1 protocol. The service speaks v2, at {_V2}.",
            b"inputs": f"Send the Open Inference Protocol's `inputs` to {_V2}.",
        }.items()
    },
}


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
            return _json_images(body, batch, limit)
        mistake = obstacle(body)
        if batch:
            raise UsageError(f"{_BATCH} The body is neither. {mistake or ''}".strip())
        if mistake:
            raise UnsupportedImageError(f"The body is not an image file. {mistake}")
    return [body]


def _json_images(body: bytes, batch: bool, limit: int) -> list[Upload]:
    try:
        if batch:
            several = JsonImages(BatchRequest, body, limit)
            return list(map(several.image, several.message.images[: limit + 1]))
        one = JsonImages(ImageRequest, body, limit)
        return [one.image(one.message.image)]
    except UsageError as error:
        first_key = _FIRST_KEY.search(body[:128])
        elsewhere = _OTHER_MESSAGES.get((first_key[1], batch), "") if first_key else ""
        shape = '{"images": ["BASE64"]}' if batch else '{"image": "BASE64"}'
        raise UsageError(f"{error} This route takes {shape}. {elsewhere}".strip()) from None
