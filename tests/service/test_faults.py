"""Batching, clients that leave, an engine that fails, and shutdown."""

import json
import signal
import socket

import pytest
from PIL import Image

from benchmarks.load import build_request
from tests.service.helpers import FaultyServer, Wire, as_base64, assert_error, blank, encoded
from tests.support.processes import Server, wait_until


@pytest.fixture(scope="module")
def faulty(bundle, tmp_path_factory):
    with FaultyServer(bundle, tmp_path_factory.mktemp("faults")) as server:
        yield server


def health(server):
    routes = ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready")
    return {server.client.get(route).status_code for route in routes}


def refuses_connections(server):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", server.port)) != 0


def test_a_lone_request_runs_at_once_and_concurrent_ones_together(faulty, answers, image):
    paths = list(answers)[::2][:8]
    with faulty.fault("hold"):
        lone = faulty.occupy(image)
        wires = faulty.queue(path.read_bytes() for path in paths)
        assert_error(faulty.predict(image[:60]), 422, "bad_image")  # never waits for a batch
    assert lone.answer()[0] == 200
    confidences = [wire.answer()[1]["confidence"] for wire in wires]
    assert confidences == pytest.approx([answers[path].confidence for path in paths], abs=1e-3)
    assert faulty.batches == [1, 4, 4]


def test_a_small_image_passes_heavy_ones(faulty, image):
    with faulty.fault("hold-large"):
        heavy = [Wire.predicting(faulty, blank(3000)) for _ in range(3)]
        wait_until(lambda: faulty.decodes and faulty.metric("sircplus_queue_images") == 3)
        assert faulty.predict(image).status_code == 200
        assert faulty.metric("sircplus_queue_images") == 3
    assert [wire.answer()[0] for wire in heavy] == [200] * 3


def test_a_single_image_passes_a_batch(faulty, image):
    def decoded():
        return faulty.metric("sircplus_stage_seconds_count", stage="decode")

    before = decoded()
    batch = json.dumps({"images": [as_base64(encoded(Image.new("L", (32, 32))))] * 128}).encode()
    with faulty.fault("hold-black"):
        with faulty.fault("hold"):
            first = faulty.occupy(image)
            many = Wire(faulty, build_request("/v1/predict/batch", batch))
            wait_until(lambda: decoded() == before + 129)
            (single,) = faulty.queue([image])
        assert (first.answer()[0], single.answer()[0]) == (200, 200)
        assert faulty.metric("sircplus_queue_images") == 128
    assert many.answer()[0] == 200


def test_the_queued_work_of_a_client_that_left_is_dropped(faulty, image):
    def departures():
        return faulty.metric("sircplus_errors_total", code="client_disconnected")

    left, decided = departures(), faulty.metric("sircplus_decisions_total")
    with faulty.fault("hold"):
        running = faulty.occupy(image)
        *leaving, staying = faulty.queue([image] * 4)
        uploading = Wire(faulty, build_request("/v1/predict", image)[:-10])
        for wire in (running, uploading, *leaving):
            wire.socket.close()
        wait_until(lambda: departures() == left + 5)
        assert faulty.metric("sircplus_queue_images") == 1
    assert staying.answer()[0] == 200
    assert faulty.batches == [1, 1]
    assert faulty.metric("sircplus_decisions_total") == decided + 1


def test_a_failed_inference_fails_only_its_batch(faulty, image):
    with faulty.fault("poison"):
        with faulty.fault("hold"):
            wires = [faulty.occupy(image)]
            wires += faulty.queue([encoded(Image.new("L", (32, 32))), *[image] * 5])
        outcomes = [wire.answer() for wire in wires]
    assert [status for status, _ in outcomes] == [200, 500, 500, 500, 500, 200, 200]
    assert outcomes[1][1]["code"] == "inference_failed"
    assert "injected" not in outcomes[1][1]["error"]
    assert "injected fault" in faulty.log_text
    assert health(faulty) == {200}


def test_a_dead_engine_turns_health_red_until_it_recovers_without_traffic(faulty, image):
    with faulty.fault("fail"):
        for _ in range(3):
            assert_error(faulty.predict(image), 500, "inference_failed")
        assert health(faulty) == {503}
        assert_error(faulty.client.get("/readyz"), 503, "engine_down")
        wait_until(lambda: faulty.metric("sircplus_engine_down") == 1)
    wait_until(lambda: health(faulty) == {200})
    assert faulty.predict(image).status_code == 200


def test_a_hung_engine_times_requests_out_and_turns_health_red(bundle, tmp_path, image):
    with FaultyServer(bundle, tmp_path, "--request-timeout", 1) as server:
        with server.fault("hold"):
            assert_error(server.predict(image), 503, "timeout", "request-timeout")
            wait_until(lambda: health(server) == {503})
        wait_until(lambda: health(server) == {200})


def test_stuck_decoders_show_in_health_and_metrics_and_delay_no_stop(bundle, tmp_path, image):
    with (
        FaultyServer(bundle, tmp_path, "--request-timeout", 1) as server,
        server.fault("hold-decodes"),
    ):
        assert_error(server.predict(blank(3000)), 503, "timeout")
        wait_until(lambda: server.metric("sircplus_decoders_stuck") == 1)
        assert server.client.get("/healthz").status_code == 200  # a heavy image may take long
        assert_error(server.predict(image), 503, "timeout")
        wait_until(lambda: server.metric("sircplus_decoders_stuck") == 2)
        assert_error(server.client.get("/healthz"), 503, "engine_down", "decoders")
        server.process.terminate()
        assert server.process.wait(20) == 0


def test_sigterm_finishes_requests_in_flight(bundle, tmp_path, image):
    with FaultyServer(bundle, tmp_path) as server:
        with server.fault("hold"):
            wires = [server.occupy(image), *server.queue([image] * 2)]
            idle = Wire(server, b"")
            server.process.terminate()
            wait_until(lambda: refuses_connections(server))
        assert [wire.answer()[0] for wire in wires] == [200] * 3
        # An idle connection would last a minute, so it must not be waited for.
        assert server.process.wait(20) == 0
        idle.socket.close()


@pytest.mark.parametrize(("workers", "stop"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
def test_a_stop_waits_for_an_upload_and_takes_no_new_client(bundle, image, workers, stop):
    request = build_request("/v1/predict", image, {"Expect": "100-continue"})
    with Server(bundle, "--workers", workers) as server:
        wire = Wire(server, request.removesuffix(image))
        assert wire.socket.recv(100).startswith(b"HTTP/1.1 100")
        server.process.send_signal(stop)
        wait_until(lambda: refuses_connections(server), seconds=20)
        wire.socket.sendall(image)
        assert wire.answer()[0] == 200
        assert server.process.wait(20) == 0
        assert {line["level"] for line in server.log} == {"INFO"}
