"""What the benchmarks share: their options, their bundles and their tables."""

import argparse
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

MAIN_MODEL = "timm:resnet50.tv_in1k"
# What `own_models` trains with, so that calibration has no alternatives to try.
_OWN_INPUT = {"input_size": 224, "resize": 256, "bgr": False}
_OWN_LEVELS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
SIRCPLUS = [sys.executable, "-m", "sircplus_cli"]


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder with imagenet/, fruit/ and photos/")
    parser.add_argument(
        "--work",
        type=Path,
        default=Path(".benchmarks"),
        help="for bundles; delete it to remake them",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return parser


def as_options(keywords: dict[str, object]) -> list[str]:
    """A job's keywords, as the command takes them."""
    options = []
    for keyword, value in keywords.items():
        name = keyword.replace("_", "-")
        text = ",".join(map(str, value)) if isinstance(value, tuple) else value
        options.append(f"--no-{name}" if value is False else f"--{name}={text}")
    return options


@dataclass(frozen=True)
class Workspace:
    data: Path
    work: Path
    device: str

    def bundle(
        self, name: str, *options: object, train: Path | None = None, task: str = "imagenet"
    ) -> Path:
        """ResNet-50, as published or fine-tuned on a task, calibrated on first use."""
        name = name if task == "imagenet" else f"{task}-{name}"
        out = self.work / f"{name}-{self.device}"
        if not out.exists():
            inputs = self.inputs(task) | {"out": out} | ({"train": train} if train else {})
            command = [*SIRCPLUS, "calibrate", *as_options(inputs), *map(str, options)]
            subprocess.run(command, check=True, stdout=sys.stderr)
        return out

    def inputs(self, task: str) -> dict[str, object]:
        """The keywords of `calibrate` for that model and its images."""
        sets = {name: self.data / task / name for name in ("train", "val")}
        inputs = {"model": MAIN_MODEL, "device": self.device, **sets}
        if task == "imagenet":
            return inputs
        return inputs | {"checkpoint": self._checkpoint(task), **_OWN_INPUT, **_OWN_LEVELS}

    def _checkpoint(self, task: str) -> Path:
        from benchmarks.own_models import fine_tune  # slow to import, and seldom needed

        path = self.work / f"{task}.safetensors"
        if not path.exists():
            fine_tune(self.data / task / "train", path)
        return path

    @property
    def default_bundle(self) -> Path:
        return self.bundle("default")

    def cascade_bundle(self, task: str = "imagenet") -> Path:
        return self.bundle("auto", "--fast-model=auto", task=task)

    @property
    def demo(self) -> Path:
        folder = self.work / "demo"
        if not (folder / "bundle").exists():
            subprocess.run(
                [*SIRCPLUS, "demo", "--no-serve", f"--folder={folder}"],
                check=True,
                stdout=sys.stderr,
            )
        return folder


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, ready for the docs."""
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
