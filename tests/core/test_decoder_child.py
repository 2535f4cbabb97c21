"""The child process that decodes, as a Python user meets it."""

import io
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
import tifffile
from PIL import Image

from sircplus.errors import SircplusError
from sircplus.images import child
from sircplus.images.decoding import decode
from sircplus.images.preprocessing import Preprocessing, Thumbnail
from tests.support.heavy_images import saved
from tests.support.processes import has_ended, wait_until

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and fork")

DOT = Preprocessing(size=(1, 1), resize=(1, 1), channels=1, mean=(0,), std=(1,))
LARGE_TILE = {"tile": (4096, 4096), "compression": "zlib"}
call = partial(child.call, memory=200 << 20, seconds=60)

SCRIPT = """
import os
from functools import partial
from sircplus.images.child import call
call = partial(call, memory=1 << 26, seconds=600)
"""


def test_one_child_serves_one_thread_after_another():
    first = call(os.getpid)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(call, os.getpid).result() == first != os.getpid()


def test_threads_get_their_own_answers():
    def level(value):
        return decode(saved(Image.new("L", (9, 9), value)), DOT).item()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(level, range(256))) == list(range(256))


def test_a_crash_costs_one_call():
    with pytest.raises(ChildProcessError, match=r"crashed \(exit code -9\)"):
        call(partial(signal.raise_signal, signal.SIGKILL))
    assert call(partial(abs, -1)) == 1


def test_a_child_that_dies_while_idle_costs_nothing():
    idle = psutil.Process(call(os.getpid))
    idle.kill()
    os.waitid(os.P_PID, idle.pid, os.WEXITED | os.WNOWAIT)
    assert call(os.getpid) != idle.pid


def test_what_a_library_prints_is_no_part_of_a_reply(capfd):
    assert [call(partial(os.write, stream, b"noise")) for stream in (1, 2)] == [5, 5]
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(sys.platform != "linux", reason="reads its memory on Linux only")
def test_a_child_that_keeps_memory_is_replaced():
    before = call(os.getpid)
    call(partial(exec, "import sys; sys.kept = bytearray(100 << 20)"))
    assert call(os.getpid) != before


@pytest.mark.skipif(sys.platform != "linux", reason="limits memory on Linux only")
def test_memory_that_runs_out_in_small_pieces_is_no_crash():
    with pytest.raises(MemoryError):
        call(partial(eval, "[(n,) for n in range(10**7)]"), memory=20 << 20)


def test_the_child_imports_no_inference_engine():
    modules = call(partial(eval, "list(__import__('sys').modules)"))
    assert "PIL.Image" in modules
    assert not {"onnxruntime", "faiss", "torch", "joblib"} & set(modules)


@pytest.mark.parametrize("python", ["/no/such/python", "false"])
def test_a_child_that_cannot_start_is_no_fault_of_the_image(python, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    monkeypatch.setattr(child, "_idle", type(child._idle)(list))
    with pytest.raises(SircplusError, match="cannot start") as caught:
        decode(saved(Image.new("L", (9, 9))), DOT)
    assert caught.value.code == "internal_error"


def test_a_script_needs_no_main_guard_and_a_fork_gets_its_own_child(tmp_path):
    (tmp_path / "script.py").write_text(
        f"""{SCRIPT}
first = call(os.getpid)
if (fork := os.fork()) == 0:
    raise SystemExit(call(os.getppid) != os.getpid())
print(os.waitpid(fork, 0)[1], call(os.getpid) == first)
"""
    )
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True)
    assert (result.stdout, result.stderr) == (b"0 True\n", b"")


def test_a_busy_child_ends_with_a_killed_parent():
    orphaning = "import os; os.kill(os.getppid(), 9)\\nwhile True: pass"
    program = f"{SCRIPT}print(call(os.getpid), flush=True); call(partial(exec, '{orphaning}'))"
    pid = int(subprocess.run([sys.executable, "-c", program], capture_output=True).stdout)
    wait_until(lambda: has_ended(pid))


def test_a_thumbnail_keeps_the_child():
    first = call(os.getpid)
    small = Thumbnail(size=(4, 4), resize=(4, 4), channels=1, mean=(0,), std=(1,))
    assert decode(saved(Image.new("L", (16, 8))), small).shape == (2, 4)
    assert call(os.getpid) == first


@pytest.mark.parametrize(
    "state",
    [
        "os.close(2)",
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "signal.signal(signal.SIGPROF, signal.SIG_IGN)",
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPROF])",
    ],
)
def test_its_limit_holds_whatever_state_the_program_is_in(state):
    program = f"""{SCRIPT}import signal
{state}
try:
    call(partial(sum, range(10**9)), seconds=0.05)
except TimeoutError:
    print(call(partial(sum, range(4))))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "6\n"


def test_a_small_picture_in_a_large_tile_is_tried_again_with_more_memory():
    tifffile.imwrite(file := io.BytesIO(), np.full((200, 300, 3), 77, "u1"), **LARGE_TILE)
    assert decode(file.getvalue(), DOT).item() == 77
