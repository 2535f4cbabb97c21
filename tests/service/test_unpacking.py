"""Images come out of JSON and forms as they went in, in no more memory than they are charged."""

import base64
import json
import quopri
import tracemalloc

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sircplus.errors import UsageError
from sircplus_service.http import open_inference_messages as messages
from sircplus_service.http import slices
from sircplus_service.http.uploads import unpack_images
from tests.service.helpers import as_base64, noise

ESCAPES = [("/", r"\/"), ("+", r"\u002B"), ("=", r"\u003d"), (r"\n", "\r\n"), (r"\n", r"\r\n")]


def unpacked(body, headers=None):
    return unpack_images(headers or {}, body, batch=True, limit=8)


@given(
    files=st.lists(
        st.tuples(st.binary(max_size=30), st.sampled_from([1, 40, 70])), min_size=1, max_size=3
    ),
    note=st.tuples(st.text('"\\a,é', max_size=4), st.sampled_from([1, 300])),
    prefix=st.sampled_from(["", "data:image/png;base64,"]),
    escapes=st.lists(st.sampled_from(ESCAPES), unique=True),
    size=st.integers(1, 20),
)
def test_json_may_be_escaped_and_sliced_anywhere(files, note, prefix, escapes, size):
    files = [content * times for content, times in files]
    texts = json.dumps([prefix + base64.encodebytes(file).decode() for file in files])
    for plain, escaped in escapes:
        texts = texts.replace(plain, escaped)
    body = f'{{"note": {json.dumps(note[0] * note[1])}, "images": {texts}}}'.encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slices, "_SLICE_BYTES", size)
        assert unpacked(body) == files


@pytest.mark.parametrize("filler", [b'"",', b'\\"', b"0,", b" " * 300])
def test_json_of_countless_small_parts_is_refused(filler):
    with pytest.raises(UsageError, match="max-batch-images"):
        unpacked(b'{"images": [' + filler * 20_000 + b"]}")


@pytest.mark.parametrize(
    ("name", "encode"), [(b"BASE64", base64.b64encode), (b"quoted-printable", quopri.encodestring)]
)
def test_a_part_may_have_a_transfer_encoding(name, encode):
    head = b'Content-Disposition: form-data; name="file"; filename="a"\r\nContent-Transfer-Encoding'
    body = b"--b\r\n%s: %s\r\n\r\n%s\r\n--b--\r\n" % (head, name, encode(b"\xff\0abc"))
    assert unpacked(body, {"content-type": "multipart/form-data; boundary=b"}) == [b"\xff\0abc"]


@pytest.mark.parametrize("form", ["json", "file", "field", "tensor"])
def test_unpacking_makes_one_copy(form):
    file = noise(1200)
    if form == "json":  # one such character makes Python take four bytes for each in its string
        text = "data:😀," + base64.encodebytes(file).decode()
        request = httpx.Request("POST", "/", json={"images": [text]})
    elif form == "tensor":
        tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [as_base64(file)]}
        request = httpx.Request("POST", "/", json={"inputs": [tensor]})
    else:
        request = httpx.Request(
            "POST", "/", files={"file": ("a" if form == "file" else None, file)}
        )
    body = request.read()
    tracemalloc.start()
    try:
        if form == "tensor":
            _, images = messages.read_request(body, None, 8)
        else:
            images = unpacked(body, request.headers)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert images == [file]
    assert peak < 1.25 * len(file)  # a growing buffer asks for an eighth more than it touches
