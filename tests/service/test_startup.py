"""Options, variables, devices, and what a serving process loads."""

import os
import shutil
import signal
import socket
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sircplus.backends.cuda.backend import CudaBackend
from sircplus_cli.main import app
from sircplus_cli.options import serve_parameters
from sircplus_service import server as service_server
from sircplus_service.settings import Settings
from tests.support.processes import Server, sircplus, wait_until

NO_CUDA = pytest.mark.skipif(CudaBackend.count(), reason="this machine has a GPU")

# For each option, a value that is not its default.
VALUES = {
    "host": "::1",
    "port": "9",
    "device": "cpu",
    "precision": "fp32",
    "workers": "3",
    "threads": "5",
    "api_keys": "one,two",
    "review_keys": "three",
    "root_path": "/prefix",
    "cors_origins": "https://app.example",
    "log_level": "error",
    "samples": ".",
    "reload_interval": "0",
    "max_body_mb": "1.5",
    "max_pixels": "100",
    "max_batch_images": "2",
    "max_queue": "7",
    "max_memory_mb": "900",
    "max_decode_mb": "64",
    "max_upload_mb": "8",
    "request_timeout": "2.5",
    "review_folder": "review",
    "review_max_mb": "10",
    "review_rejected": "1",
    "review_accepted": "0",
}


@pytest.fixture
def settings_from(monkeypatch):
    """The settings that the command would serve with."""
    served = []
    monkeypatch.setattr(service_server, "serve", served.append)
    monkeypatch.setattr("sircplus.process.claim_process", lambda: None)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)

    def run(*arguments, **variables):
        result = CliRunner().invoke(app, ["serve", *arguments], env=variables)
        assert result.exit_code == 0, result.output
        return served.pop()

    return run


def refusal(*arguments, **options):
    result = sircplus("serve", *arguments, check=False, timeout=60, **options)
    assert result.returncode != 0
    return result.stderr


def test_every_option_is_tried_here():
    assert (
        {each.name for each in serve_parameters()}
        == {*Settings.model_fields}
        == {"bundle", *VALUES}
    )


@pytest.mark.parametrize(("name", "value"), VALUES.items())
def test_each_option_is_also_a_variable(settings_from, monkeypatch, name, value):
    if name == "review_keys":
        monkeypatch.setenv("SIRCPLUS_REVIEW_FOLDER", "review")
    by_option = settings_from("bundle", f"--{name.replace('_', '-')}", value)
    assert getattr(by_option, name) != getattr(settings_from("bundle"), name)
    variables = {"SIRCPLUS_BUNDLE": "bundle", f"SIRCPLUS_{name.upper()}": value}
    assert settings_from(**variables) == by_option


def test_an_option_beats_its_variable(settings_from):
    assert settings_from("bundle", "--port", "1", SIRCPLUS_PORT="2").port == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_queue", "0"), ("max_body_mb", "inf"), ("api_keys", " , "), ("samples", "nowhere")],
)
def test_a_bad_value_is_named(settings_from, name, value):
    with pytest.raises(AssertionError, match=f"Invalid option or SIRCPLUS_ variable: {name}"):
        settings_from("bundle", **{f"SIRCPLUS_{name.upper()}": value})


def test_a_port_in_use(bundle):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in refusal(bundle, "--port", port)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_sighup_during_start_up_does_no_harm(bundle, image):
    starting = Server(bundle)
    maps = Path(f"/proc/{starting.process.pid}/maps")
    wait_until(lambda: "numpy" in maps.read_text(), interval=0.005)
    assert not starting.log
    starting.process.send_signal(signal.SIGHUP)
    with starting as server:
        assert server.predict(image).status_code == 200


def test_a_damaged_bundle_is_reported_once_for_all_workers(bundle, tmp_path):
    damaged = shutil.copytree(bundle, tmp_path / "bundle")
    (damaged / "probes.safetensors").write_bytes(b"")
    assert refusal(damaged, "--port", 0, "--workers", 2).count("probes.safetensors") == 1


@NO_CUDA
@pytest.mark.parametrize("workers", [1, 2])
def test_cuda_fails_at_start_where_it_cannot_run(bundle, workers):
    message = refusal(bundle, "--port", 0, "--device", "cuda", "--workers", workers)
    assert "CUDA cannot be used" in message


@NO_CUDA
def test_auto_warns_when_a_gpu_cannot_be_used(bundle, tmp_path, image, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'GPU 0: Stand-in (UUID: GPU-0)'\n")
    tool.chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with Server(bundle, env={"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}) as server:
        (warning,) = (line for line in server.log if "CANNOT BE USED" in line["message"])
        model = server.client.get("/v1/model").json()
        assert (warning["level"], model["device"]) == ("WARNING", "cpu")
        assert model["gpu_problem"] in warning["message"]
        assert server.metric("sircplus_gpu_missing") == 1
        assert server.predict(image).status_code == 200


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_allowed_core_means_one_thread_and_torch_is_never_loaded(bundle, image):
    core = min(os.sched_getaffinity(0))
    command = ["taskset", "-c", str(core), sys.executable, "-m", "sircplus_cli"]
    with Server(bundle, command=command) as server:
        assert [line["threads"] for line in server.log if "threads" in line] == [1]
        assert server.predict(image).status_code == 200
        for route in ("/", "/v1/model", "/metrics", "/openapi.json", "/v2"):
            server.client.get(route).raise_for_status()
        libraries = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "/onnxruntime/" in libraries
    assert "/torch/" not in libraries
