"""Past a limit, the answer comes at once and names it."""

import json
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import nullcontext

import pytest
from PIL import Image

from benchmarks.load import build_request
from sircplus.bundle.reading import Bundle
from sircplus.images.decoding import decode_views
from tests.service.helpers import FaultyServer, Wire, as_base64, assert_error, blank, encoded, noise
from tests.support.processes import COMMAND, Server, wait_until

MEGABYTE = 1 << 20


@pytest.fixture(scope="module")
def tight(bundle, tmp_path_factory):
    limits = (
        "--max-body-mb 1 --max-upload-mb 1.5 --max-pixels 9000000 --max-decode-mb 4 "
        "--max-batch-images 3 --max-queue 4"
    )
    with FaultyServer(bundle, tmp_path_factory.mktemp("faults"), *limits.split()) as server:
        yield server


def test_a_50_megapixel_photo_passes_the_defaults(server):
    photo = Image.linear_gradient("L").resize((8660, 5774)).convert("RGB")
    assert server.predict(encoded(photo, "JPEG")).status_code == 200


def test_the_body_limit_is_exact(tight, image):
    assert tight.predict(image.ljust(MEGABYTE, b"\0")).status_code == 200
    assert_error(tight.predict(bytes(MEGABYTE + 1)), 413, "body_too_large", "max-body-mb")


def test_a_declared_length_is_refused_before_the_body_comes(tight):
    head = b"POST /v1/predict HTTP/1.1\r\nHost: x\r\nContent-Length: 9999999999\r\n\r\n"
    assert Wire(tight, head).answer()[0] == 413


def test_clients_that_are_still_sending_get_their_413(tight, tmp_path):
    body, url = bytes(30 * MEGABYTE), f"{tight.url}/v1/predict"
    assert_error(tight.predict(body), 413, "body_too_large")
    assert_error(tight.predict(iter([body[:MEGABYTE]] * 30)), 413, "body_too_large")

    # urllib says `Connection: close`, and reads nothing until it has sent everything.
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, body)
    assert json.load(refusal.value)["code"] == "body_too_large"

    (tmp_path / "body").write_bytes(body)
    for options in ([], ["-H", "Expect:"]):
        command = ["curl", "-sS", "--noproxy", "*", *options, "--data-binary", "@body", url]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
        assert json.loads(result.stdout)["code"] == "body_too_large"


def test_an_image_too_large_to_decode_is_an_error_and_no_rejection(tight):
    before = tight.metric("sircplus_decisions_total")
    assert_error(tight.predict(blank(3001)), 413, "image_too_large", "max-pixels")
    assert_error(tight.predict(blank(3000)), 413, "image_too_large", "max-decode-mb")
    assert tight.metric("sircplus_decisions_total") == before


@pytest.mark.parametrize("count", [3, 4, 50])
def test_images_in_a_batch(tight, image, count):
    texts = [as_base64(image)] * count
    tensor = {"name": "image", "datatype": "BYTES", "shape": [count], "data": texts}
    for response in (
        tight.client.post("/v1/predict/batch", json={"images": texts}),
        tight.client.post("/v1/predict/batch", files=[("file", image)] * count),
        tight.client.post("/v2/models/sircplus/infer", json={"inputs": [tensor]}),
    ):
        if count == 3:
            assert response.status_code == 200
        else:
            assert_error(response, 413, "too_many_images", "max-batch-images")


def batch_of(count, image):
    body = json.dumps({"images": [as_base64(image)] * count}).encode()
    return build_request("/v1/predict/batch", body)


def test_a_full_queue_sheds_load_stays_healthy_and_still_has_room_for_a_batch(tight, image):
    with tight.fault("hold"):
        wires = [tight.occupy(image), *tight.queue([image] * 3)]
        head_only = Wire(tight, build_request("/v1/predict", image).removesuffix(image))
        assert head_only.answer()[1]["code"] == "overloaded"
        wires.append(Wire(tight, batch_of(3, image)))
        wait_until(lambda: tight.metric("sircplus_queue_images") == 7)
        for route in ("/v1/predict", "/v1/predict/batch", "/v2/models/sircplus/infer"):
            assert_error(tight.client.post(route), 503, "overloaded", "max-queue")
        assert tight.metric("sircplus_requests_total", route="/v1/predict", status="503") > 0
        assert tight.client.get("/readyz").status_code == 200
    assert [wire.answer()[0] for wire in wires] == [200] * 5
    assert tight.metric("sircplus_queue_images") == 0


def test_batches_that_fill_the_queue_leave_room_for_single_images(tight, image):
    with tight.fault("hold"):
        wires = [Wire(tight, batch_of(2, image)) for _ in range(2)]
        wait_until(lambda: tight.metric("sircplus_queue_images") == 4)
        assert Wire(tight, batch_of(2, image)).answer()[1]["code"] == "overloaded"
        wires += tight.queue([image] * 4)
    assert [wire.answer()[0] for wire in wires] == [200] * 6


def reservation(file, bundle):
    sizes = []
    views = Bundle.open(bundle).manifest.views
    decode_views(file, views, reserve=lambda size: nullcontext(sizes.append(size) or size))
    return max(sizes) / MEGABYTE


def test_a_decode_waits_for_memory_and_is_dropped_if_its_client_leaves(bundle, tmp_path, image):
    large = blank(3000)
    limit = 1.5 * reservation(large, bundle)
    with FaultyServer(bundle, tmp_path, "--threads", 3, "--max-decode-mb", limit) as server:
        with server.fault("hold-large"):
            first = Wire.predicting(server, large)
            wait_until(lambda: server.decodes)
            leaving, second = (Wire.predicting(server, large) for _ in range(2))
            wait_until(lambda: server.metric("sircplus_queue_images") == 3)
            leaving.socket.close()
            wait_until(lambda: server.metric("sircplus_queue_images") == 2)
            assert server.predict(image).status_code == 200
            assert server.decodes == 2
        assert (first.answer()[0], second.answer()[0], server.decodes) == (200, 200, 3)


def test_a_decode_near_its_ceiling_does_not_wait_for_all_others_to_end(bundle, tmp_path):
    larger, large = blank(8400), blank(3000)
    limit = reservation(larger, bundle) / 0.74
    assert 0.01 < reservation(large, bundle) / limit < 1 / 8
    with FaultyServer(bundle, tmp_path, "--max-decode-mb", limit) as server:
        with server.fault("hold-large"):
            wires = [Wire.predicting(server, large)]
            wait_until(lambda: server.decodes == 1)
            wires.append(Wire.predicting(server, larger))
            wait_until(lambda: server.decodes == 2)
        assert [wire.answer()[0] for wire in wires] == [200, 200]


def test_a_form_or_json_counts_twice(tight, image):
    padded = image.ljust(700_000, b"\0")
    assert tight.predict(padded).status_code == 200
    for body in ({"files": {"file": padded}}, {"json": {"image": as_base64(padded)}}):
        assert_error(tight.client.post("/v1/predict", **body), 413, "body_too_large", "twice")


def test_a_stalled_upload_gives_way_when_its_memory_is_needed(tight, image):
    large = image.ljust(MEGABYTE, b"\0")
    stalled = Wire(tight, build_request("/v1/predict", large)[:-10])
    for _ in range(30):  # turns of the event loop, in which it reads all that was sent
        tight.client.get("/healthz")
    assert tight.predict(image).status_code == 200
    wait_until(lambda: tight.predict(large).status_code == 200)
    status, body = stalled.answer()
    assert (status, body["code"]) == (408, "upload_timeout")
    assert "stalled" in body["error"]


def test_large_uploads_leave_room_for_small_ones(tight, image):
    with tight.fault("hold"):
        wires = [tight.occupy(image.ljust(MEGABYTE, b"\0"))]
        assert_error(tight.predict(image.ljust(MEGABYTE // 2, b"\0")), 503, "overloaded")
        wires += tight.queue([image.ljust(5 * MEGABYTE // 16, b"\0"), image])
    assert [wire.answer()[0] for wire in wires] == [200] * 3


@pytest.mark.skipif(sys.platform == "win32", reason="needs ulimit")
def test_idle_connections_cannot_use_up_the_open_files(bundle, image):
    command = ["sh", "-c", 'ulimit -n 200 && exec "$@"', "sh", *COMMAND]
    with Server(bundle, "--reload-interval", 0.01, command=command) as server:
        idle = [Wire(server, b"POST /v1/predict"[: number % 9]) for number in range(300)]
        assert Wire.predicting(server, image).answer()[0] == 200
        assert Wire(server, build_request("/healthz")).answer()[0] == 200
        assert {line["level"] for line in server.log} == {"INFO"}
        for wire in idle:
            wire.socket.close()


@pytest.mark.parametrize(
    "content",
    [
        build_request("/healthz", None, dict.fromkeys(map(str, range(201)), "")),
        build_request("/healthz") * 100,
    ],
    ids=["headers", "pipelined requests"],
)
def test_too_many_small_parts_are_cut_off(tight, content):
    with Wire(tight, content).socket as connection:
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_memory_of_uploads_in_flight(tight):
    large = noise(550)
    with tight.fault("hold"):
        first = tight.occupy(large)
        assert_error(tight.predict(large), 503, "overloaded", "max-upload-mb")
    assert first.answer()[0] == 200
    assert tight.predict(large).status_code == 200


def test_endless_headers_are_cut_off(tight):
    wire = Wire(tight, b"GET /healthz HTTP/1.1\r\nX-Filler: ")
    with wire.socket, pytest.raises(ConnectionError):  # noqa: PT012
        for _ in range(64):
            wire.socket.sendall(b"x" * MEGABYTE)


def test_stalled_clients_are_timed_out_and_harm_nobody(bundle, image):
    request = build_request("/v1/predict", image)
    with Server(bundle, "--request-timeout", 1) as server:
        silent, in_head, in_body = (Wire(server, request[:end]) for end in (0, 30, -10))
        feedback = Wire(server, build_request("/v1/feedback", b'{"label": null}')[:-5])
        later_head = Wire(server, build_request("/healthz"))
        assert server.predict(image).status_code == 200
        while b"bundle_id" not in later_head.socket.recv(1000):
            pass
        later_head.socket.sendall(request[:30])

        for wire in (in_body, feedback):
            status, body = wire.answer()
            assert (status, body["code"]) == (408, "upload_timeout")
            assert "request-timeout" in body["error"]
        for wire in (silent, in_head, later_head):
            with wire.socket:
                assert wire.socket.recv(1) == b""
