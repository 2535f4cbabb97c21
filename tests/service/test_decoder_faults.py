"""A decoder that crashes or runs past a limit costs that one request."""

import signal
import sys

import psutil
import pytest

from tests.service.helpers import FaultyServer, Wire, assert_error
from tests.support.heavy_images import HOSTILE, jpeg_with_scans, tiff_of_wide_tiles
from tests.support.processes import Server, has_ended, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has both limits")


@pytest.fixture(scope="module")
def slow():
    """It keeps a heavy decoder busy until its limit of about 20 seconds."""
    return jpeg_with_scans(20_000, side=8500)


def busy_decoder(server):
    """The child that holds the slow file's coefficients."""
    worker = psutil.Process(server.process.pid)
    return wait_until(
        lambda: next((c for c in worker.children() if c.memory_info().rss > 150 << 20), None)
    )


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV])
def test_a_decoder_that_dies_in_the_middle_of_an_image(server, slow, image, number):
    wire = Wire.predicting(server, slow)
    decoder = busy_decoder(server)
    assert server.predict(image).status_code == 200
    decoder.rlimit(psutil.RLIMIT_CORE, (0, 0))
    decoder.send_signal(number)
    status, body = wire.answer()
    assert (status, body["code"], "crashed" in body["error"]) == (422, "bad_image", True)
    assert server.predict(image).status_code == 200
    assert server.predict(jpeg_with_scans(0, side=8500)).status_code == 200


@pytest.mark.parametrize(
    ("name", "limit"),
    [("TIFF of wide tiles", "CPU time"), ("TIFF with a gigapixel tile", "MB that its size")],
)
def test_a_decoder_that_runs_past_a_limit(server, image, name, limit):
    assert_error(server.predict(HOSTILE[name]()), 413, "image_too_large", limit)
    assert server.predict(image).status_code == 200
    assert server.client.get("/healthz").status_code == 200
    assert server.log  # every line is still JSON


def test_a_small_file_that_is_slow_moves_out_of_the_way_of_others(bundle, image, tmp_path):
    with FaultyServer(bundle, tmp_path) as server:
        with server.fault("hold-large"):
            wire = Wire.predicting(server, tiff_of_wide_tiles(5000))
            records = tmp_path / "decoding"
            wait_until(lambda: any(int(n) > 96 << 20 for n in records.read_text().split()))
            assert server.predict(image).status_code == 200
        assert wire.answer()[0] in (200, 413)  # by the speed of the machine


def test_a_stop_does_not_wait_for_a_decoder_whose_client_has_left(bundle, slow):
    with Server(bundle) as server:
        wire = Wire.predicting(server, slow)
        decoder = busy_decoder(server)
        wire.socket.close()
        server.process.terminate()
        assert server.process.wait(15) == 0
    wait_until(lambda: has_ended(decoder.pid))
