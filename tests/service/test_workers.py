"""Several worker processes: their clients, their deaths and their end."""

import shutil
import signal
import sys

import psutil
import pytest
from PIL import Image

from benchmarks.load import build_request
from tests.service.helpers import FaultyServer, Wire, blank, encoded
from tests.support.processes import Server, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a listener each needs Linux")

# All of them going to one of two workers has a chance of one in a billion.
CLIENTS = 31


def workers(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


def sockets(process, status):
    return [each for each in process.net_connections("tcp") if each.status == status]


def wait_for_both(server, loads):
    wait_until(lambda: server.log_text.count("Loaded the bundle") == loads)
    wait_until(lambda: all(sockets(each, psutil.CONN_LISTEN) for each in workers(server)))


def kill(worker):
    worker.kill()
    wait_until(lambda: not worker.is_running())


def statuses(server, image):
    wires = [Wire.predicting(server, image) for _ in range(CLIENTS)]
    return {wire.answer()[0] for wire in wires}


def assert_each_has_its_own_clients(server):
    assert [len(sockets(each, psutil.CONN_LISTEN)) for each in workers(server)] == [1, 1]
    wires = [Wire(server, build_request("/healthz")) for _ in range(CLIENTS)]
    for wire in wires:
        assert wire.socket.recv(12) == b"HTTP/1.1 200"
    assert all(sockets(each, psutil.CONN_ESTABLISHED) for each in workers(server))
    for wire in wires:
        wire.socket.close()


def test_the_others_serve_until_a_dead_worker_can_be_replaced(bundle, tmp_path, image):
    path = shutil.copytree(bundle, tmp_path / "bundle")
    with Server(path, "--workers", 2, "--reload-interval", 0) as server:
        server.client.headers["Connection"] = "close"
        server.client.get("/healthz")  # so that no connection to a worker is kept
        wait_for_both(server, loads=2)
        assert statuses(server, image) == {200}
        assert_each_has_its_own_clients(server)

        (path / "rows.safetensors").rename(tmp_path / "rows")
        kill(workers(server)[0])
        assert statuses(server, image) == {200}
        wait_until(lambda: "could not be replaced" in server.log_text)
        assert "rows.safetensors is missing" in server.log_text
        assert statuses(server, image) == {200}
        assert server.metric("sircplus_queue_capacity") == 256

        (tmp_path / "rows").rename(path / "rows.safetensors")
        server.process.send_signal(signal.SIGHUP)
        wait_for_both(server, loads=4)  # a reload and a start
        assert_each_has_its_own_clients(server)
        assert server.metric("sircplus_queue_capacity") == 2 * 256
        assert server.metric("sircplus_decisions_total") == 3 * CLIENTS

        (path / "rows.safetensors").unlink()
        for worker in workers(server):
            worker.kill()
        assert server.process.wait(60) != 0
        assert "A worker could not start" in server.log_text


def test_a_replacement_keeps_its_number_and_is_not_rushed_if_it_crashes(bundle, tmp_path, image):
    with FaultyServer(bundle, tmp_path, "--workers", 2) as server:
        wait_for_both(server, loads=2)
        with server.fault("crash"):
            kill(workers(server)[1])
            wait_until(lambda: "The next try is in 5 seconds" in server.log_text)
        (died,) = (line["worker"] for line in server.log if line["message"] == "A worker died")
        first, second, replacement, *_ = map(int, (tmp_path / "workers").read_text().split())
        assert ({first, second}, replacement) == ({0, 1}, died)
        assert statuses(server, image) == {200}


def test_a_broken_worker_is_replaced_and_a_frozen_one_delays_no_stop(bundle, tmp_path, image):
    (tmp_path / "impatient").touch()
    with FaultyServer(bundle, tmp_path, "--workers", 2, "--request-timeout", 2) as server:
        wait_for_both(server, loads=2)
        broken, other = workers(server)
        with server.fault(f"broken-{broken.pid}"):
            assert 500 in statuses(server, image)
            wait_until(lambda: not broken.is_running())
        assert "unwell" in server.log_text
        assert other.is_running()
        other.suspend()
        server.process.terminate()
        assert server.process.wait(20) == 0
        wait_until(lambda: not other.is_running())


def test_a_request_may_take_more_than_one_workers_share_unless_it_stalls(bundle):
    """With so little memory, a worker's shares are 144 MB for decodes and 80 MB for bodies."""
    large = encoded(Image.new("L", (9, 9)), "JPEG").ljust(100 << 20, b"\0")
    with Server(bundle, "--workers", 2, "--max-memory-mb", 1) as server:
        assert server.predict(blank(7072)).status_code == 200  # 50 megapixels
        stalled = Wire(server, build_request("/v1/predict", large)[:-10])
        status, body = stalled.answer()
        assert (status, "stalled" in body["error"]) == (408, True)
        assert server.predict(large).status_code == 200


def test_workers_end_with_a_killed_supervisor(bundle, tmp_path):
    with Server(bundle, "--workers", 2, env={"TMPDIR": str(tmp_path)}) as server:
        orphans = workers(server)
        server.process.kill()

        def has_ended(worker):
            try:
                return worker.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        wait_until(lambda: all(map(has_ended, orphans)))
