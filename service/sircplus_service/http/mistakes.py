"""Naming the usual mistakes of a client that meant to send an image. Nothing sent is quoted."""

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
    rb"(?i)\"?https?:": "It is a URL, which the service does not fetch. Send the image itself.",
    rb"b['\"]": "It is the text that Python prints for bytes. Send the bytes, not str() of them, "
    "and .decode() base64.",
    rb"\x89PNG": "It is a PNG without its line breaks, as curl -d sends it. Use --data-binary.",
    rb"\x93NUMPY": "It is a NumPy array. Encode the pixels as a PNG.",
    rb"\[object \w+\]$": "It is the name of a JavaScript object. Pass the File or Blob itself.",
}
_FORM_FIELD = re.compile(rb"[\w.%-]{1,64}=[\w%+/.-]")
_BASE64 = re.compile(rb'"?(?:data:[^,]*,)?([A-Za-z0-9+/_-]{24})')


def in_text(text: bytes | memoryview, curl: str = "") -> str:
    """What was sent in place of an image, and what to do. Empty if it is no usual mistake."""
    start = bytes(text[:_START_BYTES]).strip()
    for pattern, advice in _KNOWN_STARTS.items():
        if re.match(pattern, start):
            return advice
    if len(text) < _START_BYTES and has_image_suffix(start.decode(errors="replace")):
        return f"It is a file's name, not its content. {curl}".strip()
    return ""


def in_file(content: bytes, curl: str) -> str:
    """The same for a body or a form's part. `curl` is the option that would have sent a file."""
    if advice := in_text(content, f"With curl, write {curl}, with the @."):
        return advice
    start = content[:_START_BYTES].strip()
    if (digits := _BASE64.match(start)) and format_of(base64.urlsafe_b64decode(digits[1])):
        return f"It is base64 with no JSON object around it. {_AS_JSON}"
    if _FORM_FIELD.match(start):
        return f"It is a URL-encoded form, which cannot hold a file. {_AS_JSON}"
    return ""
