"""JSON that holds images in base64. Pydantic checks everything but the images' own text.

Given a whole large body, it would copy that text and hold the GIL until it had finished.
"""

import base64
import io
import json
from collections.abc import Iterator
from typing import Generic, TypeVar

from pydantic import BaseModel, ValidationError

from sircplus.errors import ImageError, UsageError, describe
from sircplus_service.http import mistakes
from sircplus_service.http.slices import slices
from sircplus_service.inference.order import Upload

Model = TypeVar("Model", bound=BaseModel)

# A longer string stays in the body, and the parser sees its number, padded to beyond this length.
LONGEST_TEXT = 1024
# Parsed, each JSON value takes far more memory than its few bytes in the body.
_SPARE_VALUES = 10_000
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_LONGEST_ESCAPE = len(r"\u002B")


def parse_json(model: type[Model], text: bytes | bytearray) -> Model:
    """Validate a small JSON body, or raise a UsageError that names the field."""
    try:
        return model.model_validate_json(text.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise UsageError(f"The JSON is not valid here: {describe(error)}.") from None


class JsonImages(Generic[Model]):
    """Parses the body up to `end` into `message`. A request may hold `limit` images."""

    def __init__(self, model: type[Model], body: bytes, limit: int, end: int | None = None) -> None:
        self._long_texts: list[memoryview] = []
        most = 2 * limit + _SPARE_VALUES  # an image may bring a second comma in its prefix
        outline = bytearray()
        for count, part in enumerate(self._parts(body, len(body) if end is None else end)):
            if count > most or len(outline) + len(part) > LONGEST_TEXT * most // 2:
                raise _too_many_values(most, limit)
            outline += part
        if outline.count(b",") > most:
            raise _too_many_values(most, limit)
        # A shell script pastes the lines of `base64` into a string as they are, which JSON forbids.
        self.message = parse_json(model, outline.translate(None, b"\r\n"))

    def image(self, text: str) -> Upload:
        """Decode the file for which one of the message's strings stands."""
        if len(text) > LONGEST_TEXT:
            return _from_base64(self._long_texts[int(text[-20:])])
        return _from_base64(memoryview(json.dumps(text)[1:-1].encode()))

    def _parts(self, body: bytes, end: int) -> Iterator[bytes | memoryview]:
        """The body in pieces that end at quotes, with a number in place of each long string."""
        view, done, search, in_string = memoryview(body), 0, 0, False
        while (quote := body.find(b'"', search, end)) >= 0:
            search = quote + 1
            before = body[max(done, quote - LONGEST_TEXT) : quote]
            if (len(before) - len(before.rstrip(b"\\"))) % 2:
                yield b""  # an escaped quote, which counts against the limit too
                continue
            if in_string and quote - done > LONGEST_TEXT:
                yield b'%0*d"' % (LONGEST_TEXT + 1, len(self._long_texts))
                self._long_texts.append(view[done:quote])
            else:
                yield view[done:search]
            done, in_string = search, not in_string
        yield view[done:end]


def _too_many_values(most: int, limit: int) -> UsageError:
    return UsageError(
        f"The JSON has more than {most:,} values, or too much beside its images. Send each image "
        f"as its file in base64, not as numbers, and at most {limit} (max-batch-images) at once."
    )


def _from_base64(text: memoryview) -> Upload:
    """Decode a JSON string as it was written, without its quotes, a slice at a time."""
    start = bytes(text[:LONGEST_TEXT])
    first = start.find(b",") + 1 if b"data:" in start[:32].lower() else 0
    file, digits = io.BytesIO(), b""
    try:
        for piece in _unescaped(text[first:]):
            digits += piece.translate(_URL_SAFE, b" \t\r\n")
            whole = len(digits.rstrip(b"=")) // 4 * 4
            file.write(base64.b64decode(digits[:whole], validate=True))
            digits = digits[whole:][:4]  # at most three digits; the rest is padding
        digits = digits.rstrip(b"=")
        file.write(base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True))
    except ValueError:
        return ImageError(f"The image is not valid base64. {mistakes.in_text(text)}".strip())
    return file.getvalue()


def _unescaped(text: memoryview) -> Iterator[bytes]:
    """Slices with JSON's escapes undone. Encoders escape line breaks, and some `/`, `+` or `=`."""

    def plain(piece: bytes) -> bytes:
        return json.loads(b'"%s"' % piece, strict=False).encode() if b"\\" in piece else piece

    rest = b""
    for piece in slices(text):
        piece = rest + piece
        cut = piece.rfind(b"\\", 1 - _LONGEST_ESCAPE)  # it may go on in the next slice
        piece, rest = (piece, b"") if cut < 0 else (piece[:cut], piece[cut:])
        yield plain(piece)
    yield plain(rest)
