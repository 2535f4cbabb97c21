"""Batching, clients that leave, an engine that fails, and shutdown."""

import signal
import socket

import psutil
import pytest
from PIL import Image

from benchmarks.load import build_request
from tests.service.helpers import FaultyServer, Wire, assert_error, encoded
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


def test_small_files_that_arrive_together_do_not_share_a_fate(faulty, image, accepted, answers):
    blank_page = encoded(Image.new("1", (2000, 2000)))
    assert len(blank_page) < 4096
    requests = [build_request("/v1/predict", body) for body in (blank_page, image[:60], image)]
    wires = [Wire(faulty, b"") for _ in requests]
    faulty.client.get("/healthz")
    process = psutil.Process(faulty.process.pid)
    with faulty.fault("hold-large"):
        process.suspend()  # so that one turn of the event loop finds all three
        for wire, request in zip(wires, requests, strict=True):
            wire.socket.sendall(request)
        process.resume()
        assert wires[1].answer()[1]["code"] == "bad_image"
        confidence = wires[2].answer()[1]["confidence"]
        assert confidence == pytest.approx(answers[accepted].confidence, abs=1e-3)
    assert wires[0].answer()[0] == 200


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
