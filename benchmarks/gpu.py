"""ResNet-50 on a GPU, from JPEG to answer over HTTP, beside FastAPI with a batcher.

It needs no network, and no images but the JPEGs to send. The weights are random, which changes
no timing. The subspace has its full size, and the recipe is the paper's, which costs the most.
"""

import argparse
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.contenders import Contender, Tuning, ours
from benchmarks.load import build_request, closed_loop
from benchmarks.serving import Race, fastest, report, started
from benchmarks.workspace import SIRCPLUS, print_table
from sircplus.backends.choice import default_workers
from sircplus.images.files import walk_images
from sircplus.parallel import threaded_map
from sircplus.process import available_cores

STAGES = ("read", "decode", "queue", "inference", "scoring")


def untrained_resnet50() -> object:
    """The last layer of each block is damped, so that activations stay as small as trained ones."""
    import torch
    import torchvision

    torch.manual_seed(0)
    net = torchvision.models.resnet50()
    for name, layer in net.named_modules():
        if name.endswith("bn3"):
            torch.nn.init.constant_(layer.weight, 0.2)
    net.fc.bias.data[0] = 5  # one class leads, as it does for a trained model
    return net


def write_crops(photos: list[Path], folder: Path, count: int, seed: int) -> Path:
    pictures = [Image.open(path).convert("RGB").resize((256, 256)) for path in photos]

    def write(number: int) -> None:
        left, top, side = np.random.default_rng([seed, number]).integers((0, 0, 32), (160, 160, 96))
        crop = pictures[number % len(pictures)].crop((left, top, left + side, top + side))
        crop.save(folder / f"{number}.jpg")

    folder.mkdir()
    list(threaded_map(write, range(count), available_cores()))
    return folder


def calibrate(photos: list[Path], work: Path, device: str, bank: int) -> Path:
    options = {
        "model": "benchmarks.gpu:untrained_resnet50",
        "train": write_crops(photos, work / "train", bank, seed=0),
        "val": write_crops(photos, work / "val", min(bank, 500), seed=1),
        "input-size": 224,
        "resize": 256,
        "mean": 0.45,
        "std": 0.23,
        "coverage": 0.9,
        "recipe": "paper",
        "precision": "fp16",
        "device": device,
        "cache": work / "cache",
        "out": work / "bundle",
    }
    given = [f"--{name}={value}" for name, value in options.items()]
    subprocess.run([*SIRCPLUS, "calibrate", *given], check=True)
    return work / "bundle"


def totals(server: Contender) -> Counter[str]:
    """The seconds spent in each stage so far, and how many batches and images there were."""
    (reply,) = closed_loop(server.port, [build_request("/metrics")], 1)
    return Counter(
        {
            sample.labels.get("stage", "") + sample.name.removeprefix("sircplus"): sample.value
            for family in text_string_to_metric_families(reply.body.decode())
            for sample in family.samples
        }
    )


def stage_shares(server: Contender, images: list[bytes], clients: int, seconds: float) -> list[str]:
    with server.awake():
        before, cpu = totals(server), server.cpu_seconds
        closed_loop(server.port, list(map(server.request, images)), clients, seconds)
        cpu, spent = server.cpu_seconds - cpu, totals(server) - before
    mean = {
        stage: spent[f"{stage}_stage_seconds_sum"] / spent[f"{stage}_stage_seconds_count"]
        for stage in (*STAGES, "total")
    }
    answered = spent["_batch_size_sum"]
    return [
        str(clients),
        *(f"{1000 * mean[stage]:.2f} ({mean[stage] / mean['total']:.0%})" for stage in STAGES),
        f"{1000 * mean['total']:.2f}",
        f"{answered / spent['_batch_size_count']:.1f}",
        f"{1000 * cpu / answered:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs")
    parser.add_argument("--device", default="cuda", help="cpu rehearses the benchmark")
    parser.add_argument("--bundle", type=Path, help="a ResNet-50 with fp16, to use instead")
    parser.add_argument("--bank", type=int, default=5_000)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 32, 128, 512])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2)
    given = parser.parse_args()
    photos, cores = sorted(walk_images(given.photos)), available_cores()
    images = [path.read_bytes() for path in photos]

    with tempfile.TemporaryDirectory() as work:
        bundle = given.bundle or calibrate(photos, Path(work), given.device, given.bank)
        peers = [
            fastest(
                [
                    Tuning(runtime, workers, cores // workers, 32).contender(
                        bundle, given.device, "fp16"
                    )
                    for workers in sorted({max(1, cores // share) for share in (1, 2)})
                ],
                images,
                clients=given.clients[-1],
            )
            for runtime in ("ONNX Runtime", "PyTorch")
        ]
        own = ours("sircplus", bundle, given.device, "--precision=fp16")
        own.workers = default_workers(given.device)
        with started([*peers, own], images[0]):
            results = Race(given.rounds, given.seconds).run([*peers, own], images, given.clients)
            report(f"{len(images)} JPEGs on {cores} cores", results, [*peers, own], peers)
            rows = [stage_shares(own, images, count, given.seconds) for count in given.clients]
    header = ["At once", *STAGES, "total", "Mean batch", "CPU ms an image"]
    print_table(f"sircplus, {own.workers} workers: ms in each stage (share)", header, rows)


if __name__ == "__main__":
    main()
