"""The images in a multipart form, each copied once and never to the disk."""

import io
from typing import Any

from python_multipart import MultipartParser
from python_multipart.decoders import Base64Decoder, QuotedPrintableDecoder
from python_multipart.multipart import parse_options_header

from sircplus.errors import UsageError
from sircplus.images.decoding import format_of
from sircplus.images.files import has_image_suffix
from sircplus_service.http.obstacles import is_base64_image
from sircplus_service.http.slices import slices
from sircplus_service.inference.order import Upload

_MAX_OTHER_FIELDS = 1000
_DECODERS = {b"base64": Base64Decoder, b"quoted-printable": QuotedPrintableDecoder}


def form_images(content_type: str, body: bytes, limit: int) -> list[Upload]:
    """Reading stops soon after `limit` images."""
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
        raise UsageError(f"The form holds no file. {form.advice}")
    return form.images


def _advice(field: bytes) -> str | None:
    """For a part without a file name that was meant as the image."""
    if format_of(field):
        return "A part holds an image, but has no file name. Give it one, or name the part `file`."
    if is_base64_image(field):
        return 'A field holds base64. Send the file itself, or JSON: {"image": "BASE64"}.'
    if has_image_suffix(field[-16:].decode(errors="replace")):
        return "A field holds a file's name. With curl, write -F file=@photo.jpg, with the @."
    return None


class _Form:
    """The parser's callbacks. Its own `FormParser` makes two copies of a part with no file name."""

    def __init__(self) -> None:
        self.images: list[Upload] = []
        self.has_ended = False
        self.advice = "Send the image as a part that has a file name, or is named `file`."
        self._other_fields = 0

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
        if not isinstance(self._writer, io.BytesIO):
            self._writer.finalize()
        _, options = parse_options_header(self._headers.get(b"content-disposition"))
        content = self._content.getvalue()
        if b"filename" in options:
            self.images.append(content)
        elif options.get(b"name") == b"file":
            # Some clients send bytes without a file name. Skipping one would shift the results.
            if format_of(content):
                self.images.append(content)
            else:
                mistake = f"The form's `file` is not an image file. {_advice(content) or ''}"
                self.images.append(UsageError(mistake.strip()))
        else:
            self.advice = _advice(content) or self.advice
            self._other_fields += 1
            if self._other_fields > _MAX_OTHER_FIELDS:
                raise ValueError(f"it has over {_MAX_OTHER_FIELDS:,} fields")

    def on_end(self) -> None:
        self.has_ended = True
