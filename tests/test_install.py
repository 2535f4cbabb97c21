"""The package as users install it, in a new environment outside the checkout."""

import os
import subprocess
import sys
from itertools import product

import pytest

from tests.support.docs import ROOT
from tests.support.processes import Server

pytestmark = pytest.mark.install

LINUX = ["x86_64-manylinux_2_28", "aarch64-manylinux_2_28"]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments)], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (built,) = folder.iterdir()
    return built


def install(requirement, folder):
    """Returns the new environment's `sircplus`."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    pip("--python", folder / "venv", "install", "--no-compile", requirement)
    return folder / "venv/bin/sircplus"


def test_a_plain_install_calibrates_and_serves(wheel, digit_onnx, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = install(wheel, tmp_path)
    options = ["--val", digits / "val", "--out=bundle", "--mean=1", "--std=1", "--resize=squash"]
    subprocess.run([command, "calibrate", "--model", digit_onnx, *options], check=True)
    assert "data:image/" in (tmp_path / "bundle/report.html").read_text()
    with Server("bundle", command=[command]) as server:
        answer = server.predict(digits / "samples/clean/digit-0.png").json()
        assert answer["prediction"]["label"] == "0"
        assert "<title>sircplus" in server.client.get("/").text

    assert not list(tmp_path.glob("venv/lib/*/site-packages/sklearn"))
    for extra, arguments in [
        ("torch", ["calibrate", "--model=timm:resnet18", *options]),
        ("torch", ["demo"]),
        ("ray", ["predict", "bundle", digits / "samples", "--ray-address=local"]),
    ]:
        refusal = subprocess.run([command, *arguments], capture_output=True, text=True)
        assert refusal.returncode == 2
        assert "pip install" in refusal.stderr
        assert f"[{extra}]" in refusal.stderr


@pytest.mark.gigabytes
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_with_torch_runs_the_demo(source, wheel, tmp_path):
    url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{ROOT}"
    command = install(f"sircplus[torch] @ {url}", tmp_path)
    shown = subprocess.check_output([command, "demo"], cwd=tmp_path, text=True)
    assert " accept " in shown
    assert " unfamiliar " in shown


@pytest.mark.parametrize(
    ("needs", "platform"),
    [
        *product(["pyproject.toml", "deploy/requirements/serving.txt"], LINUX),
        ("pyproject.toml", "aarch64-apple-darwin"),
    ],
)
def test_serving_needs_no_compiler(needs, platform):
    # pip's own --platform would judge the dependencies' markers by this machine.
    resolve = [sys.executable, "-m", "uv", "pip", "compile", ROOT / needs, "--only-binary=:all:"]
    target = [f"--python-platform={platform}", "--python-version=3.11"]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    assert "\nonnxruntime" in subprocess.check_output(resolve + target, text=True, env=environment)
