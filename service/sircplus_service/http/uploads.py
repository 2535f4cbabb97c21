"""Taking images out of a request's body: raw bytes, a multipart form, or base64 in JSON."""

import base64
import binascii
import math
from collections.abc import Mapping
from typing import TypeVar

from pydantic import BaseModel, Field, ValidationError
from python_multipart import FormParser
from python_multipart.multipart import Field as FormField
from python_multipart.multipart import File, parse_options_header

from sircplus.errors import ImageError, UsageError, describe
from sircplus.images.decoding import format_of
from sircplus_service.inference.order import Upload

Model = TypeVar("Model", bound=BaseModel)

_BASE64 = "An image file in base64. Line breaks and a `data:` prefix are allowed."
_FORGOT_THE_AT = "With curl, write -F file=@photo.jpg, with the @."
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# A call into C holds the GIL even on another thread, so a large body is worked on in slices.
_SLICE = 1 << 20
_MAX_FORM_FIELDS = 1000
# Parsed, each JSON value takes far more memory than its few bytes in the body.
_SPARE_JSON_VALUES = 10_000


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
            files = _from_form(headers["content-type"], body, limit)
            if len(files) > 1 and not batch:
                raise UsageError("This route takes one image. Send several to /v1/predict/batch.")
            return files
        if body[:64].lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"["):
            if batch:
                texts = parse_json(BatchRequest, body, limit).images
                return list(map(from_base64, texts[: limit + 1]))
            return [from_base64(parse_json(ImageRequest, body, limit).image)]
        if batch:
            raise UsageError(
                'Send the images as multipart files, or as JSON: {"images": [base64]}.'
            )
    return [body]


def parse_json(model: type[Model], body: bytes, images: int) -> Model:
    """`images` is how many a request may hold; each may bring a second comma in its prefix."""
    most = 2 * images + _SPARE_JSON_VALUES
    commas = (body.count(b",", start, start + _SLICE) for start in range(0, len(body), _SLICE))
    if sum(commas) > most:
        raise UsageError(
            f"The JSON has more than {most:,} values. Send each image as its file in base64, not "
            f"as numbers, and at most {images} (max-batch-images) at once."
        )
    # A shell script pastes the lines of `base64` into the string as they are, which JSON forbids.
    text = body.removeprefix(b"\xef\xbb\xbf").replace(b"\n", b"").replace(b"\r", b"")
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        raise UsageError(f"The JSON is not valid here: {describe(error)}.") from None


def from_base64(text: str) -> Upload:
    if text[:8].lower().startswith(("http://", "https://")):
        return ImageError("The service does not fetch URLs. Send the image itself, in base64.")
    first = text.find(",") + 1 if text[:16].lstrip().lower().startswith("data:") else 0
    parts, digits = [], b""
    try:
        for start in range(first, len(text), _SLICE):
            piece = text[start : start + _SLICE].encode(errors="replace")
            digits += piece.translate(_URL_SAFE, b" \t\r\n")
            whole = len(digits.rstrip(b"=")) // 4 * 4
            parts.append(base64.b64decode(digits[:whole], validate=True))
            digits = digits[whole:][:4]  # at most three digits; the rest is padding
        digits = digits.rstrip(b"=")
        parts.append(base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True))
    except binascii.Error:
        return ImageError("The image is not valid base64.")
    return b"".join(parts)


def _from_form(content_type: str, body: bytes, limit: int) -> list[Upload]:
    images: list[Upload] = []
    ended: list[bool] = []

    def keep(file: File) -> None:
        file.file_object.seek(0)
        images.append(file.file_object.read())

    def keep_unnamed(field: FormField) -> None:
        """Some clients send bytes without a file name. Skipping one would shift the results."""
        if field.field_name == b"file":
            content = field.value or b""
            mistake = UsageError(f"The form's `file` is not an image file. {_FORGOT_THE_AT}")
            images.append(content if format_of(content) else mistake)

    try:
        parser = FormParser(
            "multipart/form-data",
            on_field=keep_unnamed,
            on_file=keep,
            on_end=lambda: ended.append(True),
            boundary=parse_options_header(content_type)[1].get(b"boundary"),
            # No image may reach the disk.
            config={"MAX_MEMORY_FILE_SIZE": math.inf, "MAX_FIELDS": _MAX_FORM_FIELDS},
        )
        for start in range(0, len(body), _SLICE):
            parser.write(body[start : start + _SLICE])
            if len(images) > limit:
                return images
    except (ValueError, LookupError) as error:
        raise UsageError(f"The multipart form cannot be read: {str(error)[:200]}") from None
    if not ended:
        raise UsageError("The multipart form is incomplete: it has no closing boundary.")
    if not images:
        raise UsageError(f"The form holds no file. {_FORGOT_THE_AT}")
    return images
