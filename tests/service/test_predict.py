"""The /v1 routes, and the forms in which an image may come."""

import base64
import json
import socket
import subprocess
from collections import Counter

import pytest

from tests.service.helpers import as_base64, assert_error, noise


def curl(server, *arguments):
    command = ["curl", "-sS", "--noproxy", "*", *arguments, f"{server.url}/v1/predict"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_answers_are_those_of_the_python_api(server, answers):
    for path, expected in answers.items():
        response = server.predict(path)
        answer = response.json()
        assert response.status_code == 200
        assert answer["confidence"] == pytest.approx(expected.confidence, abs=1e-3)
        assert answer["prediction"]["label"] == expected.prediction.label
        assert (answer["decision"] == "accept") == (answer["confidence"] >= answer["threshold"])
        assert answer["reason"] == expected.reason
        assert answer["percentiles"].keys() == {"confidence", *answer["scores"]}
        assert answer["request_id"] == response.headers["x-request-id"]


@pytest.mark.parametrize("side", [31, 700], ids=["small", "several slices"])
def test_every_form_of_upload_gives_one_answer(server, side):
    content = noise(side)
    plain = as_base64(content)
    forms = [
        {"files": {"file": ("名前.txt", content, "text/plain")}, "data": {"note": "ignored"}},
        {"content": content, "headers": {"content-type": "application/json"}},
        {"content": iter([content[:9], content[9:]])},
        {"content": b"\xef\xbb\xbf" + json.dumps({"image": plain}).encode()},
        {"json": {"image": plain.rstrip("=")}},
        {"json": {"image": f"data:image/png;base64,{plain}"}},
        {"json": {"image": base64.encodebytes(content).decode().replace("\n", "\r\n")}},
        {"json": {"image": base64.urlsafe_b64encode(content).decode()}},
    ]
    expected = server.predict(content).json()["confidence"]
    for form in forms:
        answer = server.client.post("/v1/predict", **form).json()
        assert answer.get("confidence") == pytest.approx(expected), answer


@pytest.mark.parametrize(
    "options",
    [
        ["--data-binary", "@{}"],
        ["-F", "file=@{}"],
        ["--http2", "--data-binary", "@{}"],
        ["--http1.0", "--data-binary", "@{}"],
        ["-H", "Expect: 100-continue", "--data-binary", "@{}"],
    ],
    ids=" ".join,
)
def test_curl(server, accepted, answers, options):
    answer = curl(server, *(option.format(accepted) for option in options))
    assert answer.get("confidence") == pytest.approx(answers[accepted].confidence, abs=1e-3), answer


def test_curl_without_the_at_sign_is_told_so(server, accepted):
    assert "with the @" in curl(server, "-F", f"file={accepted}")["error"]


@pytest.mark.parametrize("form", ["multipart", "json"])
def test_a_batch_keeps_its_order_and_a_bad_image_fails_alone(server, answers, image, form):
    contents = [path.read_bytes() for path in answers]
    contents[2:2] = [image[:60], b"text"]
    body = {"json": {"images": list(map(as_base64, contents))}}
    if form == "multipart":
        body = {"files": [("file", content) for content in contents]}
    results = server.client.post("/v1/predict/batch", **body).json()["results"]
    assert [results.pop(2)["code"], results.pop(2)["code"]] == ["bad_image", "unsupported_format"]
    expected = [answer.confidence for answer in answers.values()]
    assert [result["confidence"] for result in results] == pytest.approx(expected, abs=1e-3)


_FORM = {"content-type": "multipart/form-data; boundary=b"}
_PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nabc\r\n'


@pytest.mark.parametrize(
    ("route", "body", "status", "code", "naming"),
    [
        ("", {"content": b""}, 422, "bad_image", "0 bytes"),
        ("", {"content": b"%PDF-1.7"}, 415, "unsupported_format", "JPEG"),
        ("", {"content": noise(20)[:500]}, 422, "bad_image", "incomplete"),
        ("", {"content": b'{"image": '}, 422, "invalid_request", "JSON"),
        ("", {"json": {"picture": "AAAA"}}, 422, "invalid_request", "image"),
        ("", {"json": {"image": "não é base64!"}}, 422, "bad_image", "base64"),
        ("", {"files": [("file", b"a")] * 2}, 422, "invalid_request", "/v1/predict/batch"),
        ("", {"headers": {"content-type": "multipart/form-data"}}, 422, "invalid_request", "bound"),
        ("", {"headers": {"content-encoding": "gzip"}}, 422, "invalid_request", "Encoding"),
        ("/batch", {"json": {"images": []}}, 422, "invalid_request", "at least 1"),
        ("/batch", {"json": {"images": [0] * 50_000}}, 422, "invalid_request", "not as numbers"),
        ("/batch", {"content": _PART * 2, "headers": _FORM}, 422, "invalid_request", "incomplete"),
        ("/nowhere", {}, 404, "not_found", "/docs"),
    ],
)
def test_a_mistake_is_named(server, route, body, status, code, naming):
    assert_error(server.client.post(f"/v1/predict{route}", **body), status, code, naming)


def test_the_wrong_method_has_the_same_error_shape(server):
    response = server.client.get("/v1/predict")
    assert_error(response, 405, "method_not_allowed")
    assert response.headers["allow"] == "POST"


def test_a_url_is_never_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/digit.png"
        response = server.client.post("/v1/predict", json={"image": url})
        assert_error(response, 422, "bad_image", "does not fetch")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_model_is_described_as_in_its_manifest(server, bundle):
    manifest = json.loads((bundle / "manifest.json").read_text())
    model = server.client.get("/v1/model").json()
    point = manifest["operating_points"][model["precision"]]
    assert (model["bundle_id"], model["classes"]) == (manifest["id"], list("0123456789"))
    assert model["target"] == manifest["target"] | {"kind": "recall", "value": 0.95}
    assert model["threshold"] == point["threshold"]
    assert model["threshold_percentile"] == pytest.approx(0.05, abs=0.02)
    rate = point["expected"]["rejection_rate"]["value"]
    assert model["expected_rejection_rate"] == rate
    assert server.metric("sircplus_expected_rejection_rate") == rate
    for route in ("/healthz", "/readyz"):
        assert server.client.get(route).json() == {"status": "ok", "bundle_id": manifest["id"]}


def test_decisions_are_counted_by_reason_and_apart_from_errors(server, answers):
    def counts():
        reasons = ("none", "uncertain", "unfamiliar", "always_review")
        return Counter(
            {
                reason: server.metric("sircplus_decisions_total", reason=reason)
                for reason in reasons
            },
            errors=server.metric("sircplus_errors_total"),
            confidences=server.metric("sircplus_confidence_count"),
            batched=server.metric("sircplus_batch_size_sum"),
            decodes=server.metric("sircplus_stage_seconds_count", stage="decode"),
        )

    before = counts()
    for path in answers:
        server.predict(path)
    server.predict(b"text")
    server.client.post("/v1/predict/batch", json={"images": ["AAAA", "?"]})
    each = dict.fromkeys(("confidences", "batched", "decodes"), len(answers))
    expected = Counter((a.reason or "none" for a in answers.values()), errors=3, **each)
    assert counts() - before == expected


def test_parts_without_a_file_name_keep_their_place_in_a_batch(server, image, rejected):
    parts = [
        (None, rejected.read_bytes()),
        (None, b"photo.jpg"),
        ("a.png", image),
        (None, noise(700)),
    ]
    files = [("note", (None, b"BMW")), *(("file", part) for part in parts)]
    results = server.client.post("/v1/predict/batch", files=files).json()["results"]
    outcomes = [result.get("decision") or result["code"] for result in results]
    assert outcomes == ["reject", "invalid_request", "accept", "reject"]


@pytest.mark.parametrize("line_break", [b"\n", b"\r\n"])
def test_base64_lines_pasted_into_json_unescaped(server, image, line_break):
    body = b'{"image": "%s"}' % base64.encodebytes(image).replace(b"\n", line_break)
    assert server.predict(body).json()["confidence"] == server.predict(image).json()["confidence"]


PNG = noise(8)
TEXT = as_base64(PNG)
AS_JSON = {"Content-Type": "application/json"}


@pytest.mark.parametrize(
    ("request_options", "naming"),
    [
        ({"content": TEXT}, "base64 with no JSON"),
        ({"json": f"data:image/png;base64,{TEXT}"}, "base64 with no JSON"),
        ({"data": {"image": TEXT}}, "URL-encoded form"),
        ({"json": json.dumps({"image": TEXT})}, "encoded twice"),
        ({"files": {"image": (None, PNG)}}, "has no file name"),
        ({"files": {"file": (None, TEXT)}}, "base64 with no JSON"),
        ({"files": {"file": PNG}, "headers": AS_JSON}, "its Content-Type"),
        ({"content": b"------=_Part_0\r\nContent-Disposition: form-data"}, "its Content-Type"),
        ({"json": {"instances": [{"b64": TEXT}]}}, "KServe's v1"),
        ({"json": {"images": [TEXT]}}, "/v1/predict/batch"),
        ({"json": {"image": str(TEXT.encode())}}, ".decode()"),
        ({"json": {"image": "photos/cat.jpg"}}, "a file's name"),
        ({"content": str(PNG)}, "not str()"),
        ({"content": "https://example.com/cat.jpg"}, "does not fetch"),
        ({"content": b"%PDF-1.7"}, "not a JPEG"),
    ],
)
def test_each_mistake_is_named_and_only_curls_mention_curl(server, request_options, naming):
    error = server.client.post("/v1/predict", **request_options).json()["error"]
    assert naming in error
    assert "curl" not in error


def test_curls_mistakes(server, accepted):
    assert "--data-binary @FILE" in curl(server, "--data-binary", str(accepted))["error"]
    assert "curl -d" in curl(server, "-d", f"@{accepted}")["error"]
