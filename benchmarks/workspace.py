"""What the benchmarks share: their options, their bundles and their tables."""

import argparse
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

MAIN_MODEL = "timm:resnet50.tv_in1k"
FAST_MODEL = "timm:mobilenetv2_100.ra_in1k"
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


@dataclass(frozen=True)
class Workspace:
    data: Path
    work: Path
    device: str

    def bundle(self, name: str, *options: object, train: Path | None = None) -> Path:
        """ResNet-50 on ImageNet, calibrated on first use."""
        out, imagenet = self.work / f"{name}-{self.device}", self.data / "imagenet"
        if not out.exists():
            command = [
                *SIRCPLUS,
                "calibrate",
                "--model",
                MAIN_MODEL,
                "--device",
                self.device,
                "--out",
                out,
            ]
            command += ["--train", train or imagenet / "train", "--val", imagenet / "val", *options]
            subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
        return out

    @property
    def default_bundle(self) -> Path:
        return self.bundle("default")

    @property
    def cascade_bundle(self) -> Path:
        return self.bundle("cascade", "--fast-model", FAST_MODEL)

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
