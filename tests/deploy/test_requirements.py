"""The images' pinned packages. deploy/check-images.sh builds the images themselves."""

import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy.programs import ROOT, output_of
from tests.support.processes import Server

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def lines(name):
    text = (ROOT / "deploy/requirements" / name).read_text()
    return [line for line in text.splitlines() if not line.startswith("#")]


def pins(image):
    """Only NAME==VERSION gets through, and so no address."""
    pairs = (line.partition(" ;")[0].split("==") for line in lines(f"{image}.txt"))
    return dict(pairs)


@pytest.mark.parametrize(
    ("image", "extra"), [("serving", None), ("serving-cuda", "cuda"), ("calibration", "torch")]
)
def test_pins_satisfy_pyproject(image, extra):
    pinned = pins(image)
    left_out = [] if image == "calibration" else lines("calibration-only.in")
    for text in PROJECT["dependencies"] + PROJECT["optional-dependencies"].get(extra, []):
        wanted = Requirement(text)
        if (name := canonicalize_name(wanted.name)) not in left_out:
            assert name in pinned, "run deploy/pin-requirements.sh"
            assert pinned[name] in wanted.specifier, "run deploy/pin-requirements.sh"


@pytest.mark.parametrize("image", ["serving", "serving-cuda"])
def test_serving_has_no_torch_and_the_versions_of_calibration(image):
    serving, calibration = pins(image), pins("calibration")
    assert "torch" not in serving
    assert all(calibration.get(name, version) == version for name, version in serving.items())


def test_the_serving_packages_are_enough(bundle, digits):
    kept = {*pins("serving"), "sircplus"}
    hidden = [
        module
        for module, owners in packages_distributions().items()
        if kept.isdisjoint(map(canonicalize_name, owners))
    ]
    assert "scipy" in hidden
    hide = f"import sys; sys.modules.update(dict.fromkeys({hidden}))"
    run = f"{hide}; import sircplus_calibration.demo.traffic, sircplus_cli.main as m; m.main()"
    image = digits / "samples/clean/digit-3.png"
    command = [sys.executable, "-c", run]
    with Server(bundle, "--samples", digits / "samples", command=command) as server:
        assert server.predict(image).json()["prediction"]["label"] == "3"
    assert '"label"' in output_of(*command, "predict", bundle, image, "--format=jsonl")
    assert output_of(*command, "inspect", bundle)
