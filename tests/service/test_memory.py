"""Finding the container's memory limit, and sharing it out."""

import psutil
import pytest

from sircplus.process import available_memory
from sircplus_service.memory import Budget, Ledger, share_out
from sircplus_service.settings import MEGABYTE, Settings

V1, V2 = "5:cpu:/other\n4:memory:/pod/box\n0::/\n", "0::/pod/box\n"
LIMIT, UNLIMITED = 512 * MEGABYTE, 9223372036854771712


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", {"memory.max": LIMIT}, LIMIT),
        (V2, {"pod/box/memory.max": "max", "pod/memory.max": LIMIT}, LIMIT),
        (V2, {"pod/box/memory.max": "max"}, None),
        (V1, {"memory/pod/box/memory.limit_in_bytes": LIMIT}, LIMIT),
        (V1, {"memory/memory.limit_in_bytes": LIMIT}, LIMIT),
        (V1, {"memory/pod/box/memory.limit_in_bytes": UNLIMITED}, None),
        (None, {}, None),
    ],
)
def test_the_limit_is_the_tightest_cgroup_or_the_machine(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (files | ({"proc/self/cgroup": groups.strip()} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert available_memory(tmp_path) == (expected or psutil.virtual_memory().total)


def shares(**options):
    settings = Settings(bundle="bundle", threads=1, **options)
    return share_out(settings, 200 * MEGABYTE, 100 * MEGABYTE, 224 * 224 * 3)


@pytest.mark.parametrize(("megabytes", "workers"), [(2048, 1), (5120, 2), (16384, 16)])
def test_the_workers_shares_and_a_reload_fit_in_the_limit(megabytes, workers, caplog):
    found = shares(max_memory_mb=megabytes, workers=workers)
    each = (found.decodes + found.uploads + found.review_backlog) / MEGABYTE + 200 + 100
    each += 2 * 32  # idle decoding processes
    assert 0.7 * megabytes < workers * each < megabytes
    assert not caplog.records


def test_workers_draw_on_one_budget_and_a_dead_one_keeps_none_of_it():
    ledger = Ledger.shared_by(3)
    first, second, _ = (Budget(100, ledger.decodes, number) for number in range(3))
    assert first.take(250, first.capacity)
    assert not second.take(51, second.capacity)
    assert second.take(50, second.capacity)
    ledger.write_off(0)
    assert (second.used, second.own) == (50, 50)


def test_options_beat_the_shares_and_too_little_memory_is_warned_of(caplog):
    found = shares(max_memory_mb=500, workers=1, max_decode_mb=7, max_upload_mb=9)
    assert (found.decodes, found.uploads) == (7 * MEGABYTE, 9 * MEGABYTE)
    assert "limit of 500 MB may be passed" in caplog.text
