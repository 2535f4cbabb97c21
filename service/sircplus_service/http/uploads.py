"""Taking images out of a request's body: raw bytes, a multipart form, or base64 in JSON."""

import io
import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field
from python_multipart import MultipartParser
from python_multipart.decoders import Base64Decoder, QuotedPrintableDecoder
from python_multipart.multipart import parse_options_header

from sircplus.errors import UnsupportedImageError, UsageError
from sircplus.images.decoding import format_of
from sircplus_service.http import mistakes
from sircplus_service.http.json_images import JsonImages
from sircplus_service.http.slices import slices
from sircplus_service.inference.order import Upload

_BASE64 = "An image file in base64. Line breaks and a `data:` prefix are allowed."
_BATCH = 'Send the images as multipart files, or as JSON: {"images": [base64]}.'
_FIRST_KEY = re.compile(rb'"(image|images|instances|inputs)"\s*:')
_V2 = "/v2/models/sircplus/infer"
_OTHER_ROUTES = {
    b"image": "Send one to /v1/predict.",
    b"images": "Send several to /v1/predict/batch.",
    b"instances": f"`instances` is KServe's v1 protocol. The service speaks v2, at {_V2}.",
    b"inputs": f"Send the Open Inference Protocol's `inputs` to {_V2}.",
}
_MAX_OTHER_FIELDS = 1000
_DECODERS = {b"base64": Base64Decoder, b"quoted-printable": QuotedPrintableDecoder}


class ImageRequest(BaseModel):
    image: str = Field(description=_BASE64)


class BatchRequest(BaseModel):
    images: list[str] = Field(min_length=1, description=_BASE64)


def unpack_images(
    headers: Mapping[str, str], body: bytes, *, batch: bool, limit: int
) -> list[Upload]:
    """The image files in a body. Its content decides how it is read, since clients often send a
    Content-Type that they never chose.

    Reading stops soon after `limit` images: enough for the caller to see that there are too many.
    """
    if format_of(body):
        return [body]
    if headers.get("content-type", "").lower().startswith("multipart/form-data"):
        files = _form_images(headers["content-type"], body, limit)
        if len(files) > 1 and not batch:
            raise UsageError(f"This route takes one image. {_OTHER_ROUTES[b'images']}")
        return files
    if body[:64].lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"["):
        return _json_images(body, batch, limit)
    mistake = mistakes.in_file(body, curl="--data-binary @FILE")
    if batch:
        raise UsageError(f"{_BATCH} The body is neither. {mistake}".strip())
    if mistake:
        raise UnsupportedImageError(f"The body is not an image file. {mistake}")
    return [body]  # the decoder says what is wrong with it


def _json_images(body: bytes, batch: bool, limit: int) -> list[Upload]:
    try:
        if batch:
            several = JsonImages(BatchRequest, body, limit)
            return list(map(several.image, several.message.images[: limit + 1]))
        one = JsonImages(ImageRequest, body, limit)
        return [one.image(one.message.image)]
    except UsageError as error:
        shape = '{"images": ["BASE64"]}' if batch else '{"image": "BASE64"}'
        key = _FIRST_KEY.search(body[:128])
        elsewhere = _OTHER_ROUTES[key[1]] if key and f'"{key[1].decode()}"' not in shape else ""
        raise UsageError(f"{error} This route takes {shape}. {elsewhere}".strip()) from None


def _form_images(content_type: str, body: bytes, limit: int) -> list[Upload]:
    form = _Form()
    callbacks: Any = {name: getattr(form, name) for name in vars(_Form) if name.startswith("on_")}
    try:
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise ValueError("its Content-Type has no boundary. Let your client set that header.")
        parser = MultipartParser(boundary, callbacks)
        for piece in slices(body):
            parser.write(piece)
            if len(form.images) > limit:
                return form.images
    except (ValueError, LookupError) as error:
        raise UsageError(f"The multipart form cannot be read: {str(error)[:200]}") from None
    if not form.has_ended:
        raise UsageError("The multipart form is incomplete: it has no closing boundary.")
    if not form.images:
        advice = "Send the image as a part that has a file name, or is named `file`."
        if mistake := next(filter(None, map(_mistake_in_part, form.other_fields)), ""):
            advice = f"One field may have been meant as the image. {mistake}"
        raise UsageError(f"The form holds no file. {advice}")
    return form.images


def _mistake_in_part(content: bytes) -> str:
    if format_of(content):
        return "It has no file name. Give it one, or name the part `file`."
    return mistakes.in_file(content, curl="-F file=@photo.jpg")


class _Form:
    """The parser's callbacks. Its own `FormParser` makes two copies of a part with no file name."""

    def __init__(self) -> None:
        self.images: list[Upload] = []
        self.other_fields: list[bytes] = []
        self.has_ended = False

    def on_part_begin(self) -> None:
        self._headers: dict[bytes, bytes] = {}
        self._name = self._value = b""

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._name += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def on_header_end(self) -> None:
        self._headers[self._name.lower()] = self._value.strip()
        self._name = self._value = b""

    def on_headers_finished(self) -> None:
        self._content = io.BytesIO()
        decoder = _DECODERS.get(self._headers.get(b"content-transfer-encoding", b"").lower())
        self._writer: Any = decoder(self._content) if decoder else self._content

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self._writer.write(data[start:end])

    def on_part_end(self) -> None:
        if self._writer is not self._content:
            self._writer.finalize()
        _, options = parse_options_header(self._headers.get(b"content-disposition"))
        content, is_named_file = self._content.getvalue(), options.get(b"name") == b"file"
        if b"filename" in options or (is_named_file and format_of(content)):
            self.images.append(content)
        elif is_named_file:  # skipping it would shift a batch's results
            mistake = f"The form's `file` is not an image file. {_mistake_in_part(content)}"
            self.images.append(UsageError(mistake.strip()))
        elif len(self.other_fields) < _MAX_OTHER_FIELDS:
            self.other_fields.append(content)
        else:
            raise ValueError(f"it has over {_MAX_OTHER_FIELDS:,} fields")

    def on_end(self) -> None:
        self.has_ended = True
