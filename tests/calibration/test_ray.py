"""Batch jobs on a local Ray cluster of two workers."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import pytest

from sircplus.bundle.reading import Bundle
from sircplus.errors import BundleError, UsageError
from sircplus_calibration import evaluate
from sircplus_calibration.execution.ray_workers import cluster_workers, ray
from sircplus_calibration.execution.workers import open_workers
from sircplus_calibration.jobs.predict import predict_files
from tests.support.processes import COMMAND


@pytest.fixture(scope="module")
def cluster():
    """With two logical GPUs, which need no hardware."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray, "init", partial(ray.init, num_gpus=2))
        patch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
        with open_workers("cpu", "local") as workers:
            patch.undo()
            yield workers


def devices_opened(workers):
    """Where each task's back end is opened, and which GPUs its process can see."""

    def job(device):
        return lambda paths: (device, os.environ["CUDA_VISIBLE_DEVICES"])

    return set(replace(workers, open_on_worker=lambda device, _: device).map(job, [[]] * 4))


def kill_a_worker(driver):
    """One of its own descendants that is running a task, if there is any."""
    for process in driver.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "_run_task" in " ".join(process.cmdline()):
                process.kill()
                return True
    return False


class KillsOneWorker:
    """Passes tasks on to the cluster, and midway kills a worker process that is running them."""

    def __init__(self, workers):
        self.backend, self._workers, self.killed = workers.backend, workers, False

    def map(self, job, tasks):
        for number, result in enumerate(self._workers.map(job, tasks)):
            if number >= 3 and not self.killed:
                self.killed = kill_a_worker(psutil.Process())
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


def test_a_reused_worker_follows_the_gpu_that_ray_gives_it(cluster):
    @ray.remote(num_gpus=1, num_cpus=0)
    class Occupant:
        def gpu(self):
            return os.environ["CUDA_VISIBLE_DEVICES"]

    workers, free_device = cluster_workers("auto", can_grow=False), {"5": "cuda:1", "3": "cuda:0"}
    first = Occupant.remote()
    taken = ray.get(first.gpu.remote())
    assert devices_opened(workers) == {(free_device.pop(taken), "5,3")}
    second = Occupant.remote()
    taken = ray.get(second.gpu.remote())
    ray.kill(first)
    assert devices_opened(workers) == {(free_device.pop(taken), "5,3")}
    ray.kill(second)


def test_cuda_asks_a_cluster_that_has_scaled_to_zero_for_gpus(cluster, monkeypatch, caplog):
    monkeypatch.setattr(ray, "cluster_resources", dict)
    workers = cluster_workers("cuda", can_grow=True)
    assert "waiting for its autoscaler" in caplog.text
    assert {device[:5] for device, _ in devices_opened(workers)} == {"cuda:"}
    with pytest.raises(UsageError, match="finds none"):
        cluster_workers("cuda", can_grow=False)


@pytest.mark.parametrize(
    "unavailable",
    [
        lambda patch: patch.setattr(ray, "__version__", "2.610.0"),
        lambda patch: patch.delattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER"),
        lambda patch: patch.delattr("ray._private.node.Node.start_api_server"),
        lambda patch: patch.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1"),
    ],
    ids=["untested release", "no loopback switch", "no statistics hook", "switch has no effect"],
)
def test_local_ray_is_not_started_unless_it_can_be_confined(unavailable, monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("ray.init was reached"))
    unavailable(monkeypatch)
    with pytest.raises(UsageError, match="Ray was not started"), open_workers("cpu", "local"):
        pass


def test_the_command_prints_only_rows_though_a_worker_dies(bundle, digits, tmp_path):
    arguments = ["predict", bundle, "train", "val", "test", "--format=jsonl", "--ray-address=local"]
    errors = tmp_path / "stderr"
    with (
        errors.open("w") as stderr,
        subprocess.Popen(
            [*COMMAND, *arguments], cwd=digits, stdout=subprocess.PIPE, stderr=stderr, text=True
        ) as command,
    ):
        lines, killed = [], False
        for line in command.stdout:
            lines.append(line)
            killed = killed or kill_a_worker(psutil.Process(command.pid))
    assert command.returncode == 0, errors.read_text()
    assert len({json.loads(line)["path"] for line in lines}) == len(lines) == 1797
    assert "died" in errors.read_text()


def test_ray_is_not_imported_without_the_option(bundle, digits):
    program = f"""
import sys, sircplus_calibration.jobs.calibrate, sircplus_cli.main
sircplus_cli.main.app(["predict", "{bundle}", "{digits / "samples"}"], standalone_mode=False)
sys.exit("ray" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0
