"""A crash or a full disk leaves a whole bundle, and a rerun resumes."""

import errno
import itertools
import os
import shutil
import subprocess
import sys

import pytest

from sircplus.bundle.reading import Bundle
from sircplus.errors import UsageError
from sircplus_calibration import publishing, retarget
from sircplus_calibration.execution import extraction
from sircplus_calibration.execution.cache import FeatureCache

# Publishes again and again, in a child that is killed each time one line further into the code
# that writes, renames and deletes.
KILL_AT_EVERY_LINE = """
import itertools, os, signal, sys
from pathlib import Path
from sircplus.bundle.reading import Bundle
from sircplus_calibration import publishing

old, new, out = Bundle.open(sys.argv[1]), Bundle.open(sys.argv[2]), Path(sys.argv[3])
for fatal in itertools.count():
    if not out.exists() or Bundle.open(out).manifest != old.manifest:
        publishing.publish(old, out)
    if (child := os.fork()) == 0:
        lines = itertools.count()
        def trace(frame, event, _):
            if frame.f_code.co_name not in ("publish", "_write", "_exchange"):
                return None
            if next(lines) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace
        sys.settrace(trace)
        publishing.publish(new, out)
        os._exit(0)
    killed = os.waitpid(child, 0)[1] == signal.SIGKILL
    print(Bundle.open(out).manifest.id, flush=True)
    if not killed:
        break
"""


@pytest.fixture(scope="module")
def other(bundle, tmp_path_factory):
    out = tmp_path_factory.mktemp("other") / "bundle"
    retarget(bundle, out=out, recall=0.8)
    return out


def test_a_kill_at_any_moment_leaves_the_old_bundle_or_the_new(bundle, other, tmp_path):
    command = [sys.executable, "-c", KILL_AT_EVERY_LINE, bundle, other, tmp_path / "out"]
    survivors = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert len(survivors) > 50
    ids = [Bundle.open(path).manifest.id for path in (bundle, other)]
    assert [bundle_id for bundle_id, _ in itertools.groupby(survivors)] == ids


def test_a_full_disk_leaves_the_old_bundle_and_no_litter(bundle, other, tmp_path, monkeypatch):
    out, calls = shutil.copytree(bundle, tmp_path / "out"), itertools.count()

    def fill_up(descriptor):
        if next(calls) == 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(UsageError, match="No space left"):
        publishing.publish(Bundle.open(other), out)
    assert Bundle.open(out).manifest == Bundle.open(bundle).manifest
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["out"]


def test_a_file_system_that_cannot_swap(bundle, other, tmp_path, monkeypatch):
    out = shutil.copytree(bundle, tmp_path / "out")
    monkeypatch.setattr(publishing, "_exchange", lambda *_: False)
    publishing.publish(Bundle.open(other), out)
    assert Bundle.open(out).manifest == Bundle.open(other).manifest


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_only_a_bundle_is_ever_replaced(calibrate_digits, tmp_path, name):
    (tmp_path / name).write_text('{"files": ["manifest.json"]}')
    with pytest.raises(UsageError, match="not a bundle"):
        calibrate_digits(out=tmp_path)
    assert (tmp_path / name).exists()


def test_a_file_put_into_a_bundle_is_not_lost(bundle, tmp_path):
    out = shutil.copytree(bundle, tmp_path / "out")
    (out / "sign-off.txt").write_text("approved")
    with pytest.raises(UsageError, match=r"sign-off.txt"):
        retarget(out, out=out, recall=0.9)


def test_a_rerun_resumes_from_content(calibrate_digits, digits, bundle, tmp_path, monkeypatch):
    val, decoded, decode = (
        shutil.copytree(digits / "val", tmp_path / "val"),
        [],
        extraction.decode_views,
    )
    options = {"val": val, "cache": tmp_path / "cache", "recipe": "paper"}

    def counted(path, preprocessing):
        decoded.append(path)
        if interrupting and len(decoded) > 900:
            raise KeyboardInterrupt
        return decode(path, preprocessing)

    def decodes(**changes):
        decoded.clear()
        return Bundle.open(calibrate_digits(**options | changes)).manifest.id, len(decoded)

    monkeypatch.setattr(extraction, "decode_views", counted)
    interrupting = True
    with pytest.raises(KeyboardInterrupt):
        decodes()
    interrupting = False
    resumed, count = decodes()
    assert 0 < count < 700
    assert decodes(cache=None) == (resumed, 1500)
    assert decodes() == (resumed, 0)

    (stored,) = (tmp_path / "cache").iterdir()
    content = bytearray(stored.read_bytes())
    content[len(content) // 2 :: 997] = bytes(len(content[len(content) // 2 :: 997]))
    for damaged in (content, b"torn" * 100):
        stored.write_bytes(damaged)
        assert decodes()[0] == resumed
    assert decodes() == (resumed, 0)
    shutil.copy(digits / "samples/hard/2-over-3.png", next(val.glob("2/*")))
    assert decodes()[1] == 1
    assert decodes(std=0.99)[1] == 1500


def test_the_cache_drops_its_oldest_entries_only(tmp_path):
    for age, name in enumerate(["new.features", "old.features", "notes.txt"]):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (0, 1000 - age))
    FeatureCache(tmp_path).trim(150)
    assert {path.name for path in tmp_path.iterdir()} == {"new.features", "notes.txt"}
