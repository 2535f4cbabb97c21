"""Time and peak memory of `calibrate` with 6,000 and with 60,000 training images."""

import argparse
import gzip
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.workspace import SIRCPLUS, print_table


def write_split(source: Path, stem: str, folder: Path, count: int) -> None:
    pixels = gzip.decompress((source / f"{stem}-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((source / f"{stem}-labels-idx1-ubyte.gz").read_bytes())[8:]
    for index, image in enumerate(np.frombuffer(pixels, np.uint8).reshape(-1, 28, 28)[:count]):
        (folder / str(labels[index])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / str(labels[index]) / f"{index}.png")


def export_model(train: Path, path: Path) -> None:
    """In a process of its own: a child starts with its parent's peak memory."""
    program = f"""
import pathlib, torch
from sircplus_calibration.demo.model import train
network = train(pathlib.Path({str(train)!r}))
torch.onnx.export(network, (torch.zeros(1, 1, 28, 28),), {str(path)!r})
"""
    subprocess.run([SIRCPLUS[0], "-c", program], check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fashion", type=Path, help="the folder with Fashion-MNIST's four .gz files")
    source, results = parser.parse_args().fashion, {}
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        write_split(source, "t10k", work / "val", 2000)
        for count in (6000, 60_000):
            write_split(source, "train", work / str(count), count)
            if not (model := work / "model.onnx").exists():
                export_model(work / str(count), model)
            command = [
                *SIRCPLUS,
                "calibrate",
                f"--model={model}",
                "--mean=1",
                "--std=1",
                "--resize=squash",
            ]
            command += [f"--train={count}", "--val=val", "--out=bundle", f"--cache=cache-{count}"]
            started = time.perf_counter()
            process = subprocess.Popen(command, cwd=work, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise SystemExit("The calibration failed.")
            results[f"{count:,}"] = np.array(
                [time.perf_counter() - started, usage.ru_maxrss / 1024]
            )
    small, large = results.values()
    rows = [
        [name, f"{seconds:.1f}", f"{megabytes:.0f}"]
        for name, (seconds, megabytes) in results.items()
    ]
    rows.append(["Ratio", *(f"{ratio:.2f}×" for ratio in large / small)])
    print_table(
        "The demo's network on Fashion-MNIST", ["Training images", "Seconds", "Peak MB"], rows
    )


if __name__ == "__main__":
    main()
