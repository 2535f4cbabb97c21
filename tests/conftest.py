import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.processes import Server

OPT_IN = {
    "gpu": "an NVIDIA GPU",
    "install": "a package index",
    "gigabytes": "a new environment with PyTorch",
}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["SIRCPLUS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """The demo's folder: `train`, `val`, `test` and `samples/{clean,hard,other}`."""
    from sircplus_calibration.demo.digits import write_images

    folder = tmp_path_factory.mktemp("digits")
    write_images(folder)
    return folder


@pytest.fixture(scope="session")
def digit_net(digits):
    from sircplus_calibration.demo.model import train

    return train(digits / "train")


@pytest.fixture(scope="session")
def digit_onnx(digit_net, tmp_path_factory):
    from tests.support.models import export

    return export(digit_net, (1, 32, 32), tmp_path_factory.mktemp("model") / "digits.onnx")


@pytest.fixture(scope="session")
def small_onnx(digits, tmp_path_factory):
    """A weaker model, for 8 × 8 images."""
    import numpy as np
    import torch
    from PIL import Image
    from torch import nn

    from tests.support.models import export

    paths = sorted((digits / "train").glob("*/*"))
    images = torch.tensor(np.stack([Image.open(path) for path in paths]) / 255 - 1).float()
    images = nn.functional.interpolate(images[:, None], 8, mode="bilinear")
    labels = torch.tensor([int(path.parent.name) for path in paths])
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 24), nn.ReLU(), nn.Linear(24, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return export(model, (1, 8, 8), tmp_path_factory.mktemp("small") / "small.onnx")


@pytest.fixture(scope="session")
def calibrate_digits(digits, digit_onnx, tmp_path_factory):
    """Calibrates the digit model with any changes of options, and returns the bundle's path."""
    from sircplus_calibration import calibrate
    from sircplus_calibration.demo.model import PREPROCESSING

    def run(model=digit_onnx, **changes):
        out = tmp_path_factory.mktemp("bundles") / "bundle"
        options = {"train": digits / "train", "val": digits / "val", "out": out, **PREPROCESSING}
        calibrate(model, **options | changes)
        return Path((options | changes)["out"])

    return run


@pytest.fixture(scope="session")
def bundle(calibrate_digits):
    """Shared, so never change it."""
    return calibrate_digits()


@pytest.fixture(scope="session")
def server(bundle):
    """Shared, so compare its counters before and after."""
    with Server(bundle) as running:
        yield running


@pytest.fixture(scope="session")
def data():
    """The real photographs."""
    if not os.environ.get("SIRCPLUS_TEST_DATA"):
        pytest.skip("SIRCPLUS_TEST_DATA is not set")
    return Path(os.environ["SIRCPLUS_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def resnet_bundle(data, tmp_path_factory):
    """ResNet-50 on ImageNet, with every default. It takes minutes, so it is made once."""
    from tests.support.processes import sircplus

    out = tmp_path_factory.mktemp("resnet") / "bundle"
    train, val = data / "imagenet/train", data / "imagenet/val"
    sircplus(
        "calibrate",
        "--model",
        "timm:resnet50.tv_in1k",
        "--train",
        train,
        "--val",
        val,
        "--out",
        out,
    )
    return out


def pytest_addoption(parser):
    for marker, needs in OPT_IN.items():
        parser.addoption(f"--{marker}", action="store_true", help=f"run tests that need {needs}")


def pytest_itemcollected(item):
    if "data" in item.fixturenames:
        item.add_marker("photographs")


def pytest_runtest_setup(item):
    for marker, needs in OPT_IN.items():
        if item.get_closest_marker(marker) and not item.config.getoption(f"--{marker}"):
            pytest.skip(f"needs {needs}: pass --{marker}")
