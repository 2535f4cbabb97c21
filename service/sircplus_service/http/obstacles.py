"""What a body is, when it is not an image file, and what to send instead."""

import base64
import re

from sircplus.images.decoding import format_of
from sircplus.images.files import has_image_suffix

_START_BYTES = 512
_AS_JSON = 'Send the file itself, or JSON: {"image": "BASE64"}.'
_KNOWN_STARTS = {
    rb'"\s*[{\[]': "It is JSON that was encoded twice. Encode it once: in Python, pass json=data, "
    "not json=json.dumps(data).",
    rb"(?i)--[^\r\n]+\r?\ncontent-": "It is a multipart form, but its Content-Type does not say "
    "so. Leave that header to your client, which adds the form's boundary.",
    rb"(?i)\"?https?://": "It is a URL, and the service fetches none. Send the image itself.",
    rb"b['\"]": "It is the text that Python prints for bytes. Send the bytes, not str() of them.",
    rb"\x89PNG": "It is a PNG without its line breaks, as curl -d sends it. Use --data-binary.",
    rb"\x93NUMPY": "It is a NumPy array. Encode the pixels as a PNG.",
    rb"\[object \w+\]$": "It is the name of a JavaScript object. Pass the File or Blob itself.",
}
_FORM_FIELD = re.compile(rb"[\w.%-]{1,64}=[\w%+/.-]")
_BASE64 = re.compile(rb'"?(?:data:[^,]*,)?([A-Za-z0-9+/_-]{24})')


def is_base64_image(text: bytes) -> bool:
    """By its first bytes."""
    start = _BASE64.match(text[:_START_BYTES].lstrip())
    return bool(start and format_of(base64.urlsafe_b64decode(start[1])))


def obstacle(body: bytes) -> str | None:
    """One or two sentences, if it is one of the usual mistakes. None of the body is quoted."""
    start = body[:_START_BYTES].strip()
    for pattern, advice in _KNOWN_STARTS.items():
        if re.match(pattern, start):
            return advice
    if is_base64_image(start):
        return f"It is base64 with no JSON object around it. {_AS_JSON}"
    if _FORM_FIELD.match(start):
        return f"It is a URL-encoded form, which cannot hold a file. {_AS_JSON}"
    if len(body) < _START_BYTES and has_image_suffix(start.decode(errors="replace")):
        return "It is a file's name, not its content. With curl, write --data-binary @FILE."
    return None
