"""The demo's CNN, trained and calibrated in a few seconds."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from threadpoolctl import threadpool_limits
from torch import nn

from sircplus.bundle.reading import Bundle
from sircplus_calibration.demo.digits import SIDE, write_images
from sircplus_calibration.jobs.calibrate import calibrate
from sircplus_calibration.run_log import RunLog

PREPROCESSING: dict[str, Any] = {
    "input_size": SIDE,
    "channels": 1,
    "resize": "squash",
    "mean": 1.0,
    "std": 1.0,
}

_EPOCHS = 12
_BATCH = 32


class DigitNet(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            *_block(1, 16),
            *_block(16, 32),
            *_block(32, 64),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(64, 10),
        )


def train(folder: Path) -> DigitNet:
    """A small CNN, trained on the class folders."""
    paths = sorted(folder.glob("*/*.png"))
    pixels = np.stack([np.asarray(Image.open(path)) for path in paths])[:, None]
    images = torch.from_numpy(pixels / np.float32(255) - 1)
    labels = torch.tensor([int(path.parent.name) for path in paths])
    torch.manual_seed(0)
    network = DigitNet()
    optimizer = torch.optim.AdamW(network.parameters(), lr=0.003)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _EPOCHS)
    # Steps this small are slower on several threads, and far slower on a busy machine.
    with threadpool_limits(1, user_api="openmp"):
        for _ in range(_EPOCHS):
            for batch in torch.randperm(len(paths)).split(_BATCH):
                optimizer.zero_grad()
                nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
                optimizer.step()
            schedule.step()
    return network.eval()


def prepare(folder: Path) -> Bundle:
    """Write the images to `folder`, and a bundle for them to `folder/bundle`."""
    with RunLog(progress=True).step("Training a small CNN on handwritten digits"):
        write_images(folder)
        network = train(folder / "train")
    return calibrate(
        network,
        train=folder / "train",
        val=folder / "val",
        out=folder / "bundle",
        cache=None,
        progress=True,
        **PREPROCESSING,
    )


def _block(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 5, 2, 2), nn.BatchNorm2d(outputs), nn.ReLU()]
