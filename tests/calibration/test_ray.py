"""Batch jobs on a local Ray cluster of two workers."""

import json
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import psutil
import pytest

from sircplus.bundle.reading import Bundle
from sircplus.errors import BundleError
from sircplus_calibration import evaluate
from sircplus_calibration.execution.workers import open_workers
from sircplus_calibration.jobs.predict import predict_files
from tests.support.processes import sircplus


@pytest.fixture(scope="module")
def cluster():
    with open_workers("cpu", "local") as workers:
        yield workers


class KillsOneWorker:
    """Passes tasks on to the cluster, and midway kills a worker process that is running them."""

    def __init__(self, workers):
        self.backend, self._workers, self.killed = workers.backend, workers, False

    def map(self, job, tasks):
        for number, result in enumerate(self._workers.map(job, tasks)):
            if number >= 3 and not self.killed:
                for process in psutil.Process().children(recursive=True):
                    if "_run_task" in " ".join(process.cmdline()) and not self.killed:
                        process.kill()
                        self.killed = True
            yield result


def test_it_listens_on_loopback_only(cluster):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    addresses = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"}
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_nothing_gathers_usage_statistics(cluster):
    commands = [" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)]
    assert any("raylet" in command for command in commands)
    assert not any("dashboard/dashboard.py" in command for command in commands)


def test_calibration_matches_one_process_though_a_worker_dies(
    cluster, calibrate_digits, monkeypatch
):
    alone = Bundle.open(calibrate_digits(precision="fp32", cache=None))
    workers = KillsOneWorker(cluster)
    monkeypatch.setattr(
        "sircplus_calibration.jobs.calibrate.open_workers", lambda *_: nullcontext(workers)
    )
    spread = Bundle.open(calibrate_digits(precision="fp32", cache=None))
    assert workers.killed
    assert spread.manifest.id == alone.manifest.id


def test_prediction_loses_and_repeats_nothing(cluster, bundle, digits):
    workers, folders = KillsOneWorker(cluster), [digits / "train", digits / "val"]
    spread = list(predict_files(Bundle.open(bundle), folders, workers))
    with open_workers("cpu") as local:
        alone = list(predict_files(Bundle.open(bundle), folders, local))
    assert workers.killed
    assert [path for path, _ in spread] == sorted(
        p for folder in folders for p in folder.glob("*/*")
    )
    np.testing.assert_allclose(
        *([a.confidence for _, a in run] for run in (spread, alone)), atol=1e-4
    )


def test_evaluation_matches_one_process(cluster, bundle, digits, monkeypatch):
    alone = evaluate(bundle, id=digits / "test", cache=None)
    monkeypatch.setattr(
        "sircplus_calibration.jobs.evaluate.open_workers", lambda *_: nullcontext(cluster)
    )
    assert evaluate(bundle, id=digits / "test", cache=None).at_threshold == alone.at_threshold


def test_a_bundle_that_cannot_be_served_is_explained(cluster, bundle, digits):
    with pytest.raises(BundleError, match=r"^The bundle has no int8 variant"):
        list(predict_files(Bundle.open(bundle), [digits / "samples"], cluster, "int8"))


def test_the_command(bundle, digits):
    result = sircplus(
        "predict", bundle, "test", "--format=jsonl", "--ray-address=local", cwd=digits
    )
    assert len({json.loads(line)["path"] for line in result.stdout.splitlines()}) == 297


def test_ray_is_not_imported_without_the_option(bundle, digits):
    program = f"""
import sys, sircplus_calibration.jobs.calibrate, sircplus_cli.main
sircplus_cli.main.app(["predict", "{bundle}", "{digits / "samples"}"], standalone_mode=False)
sys.exit("ray" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0
