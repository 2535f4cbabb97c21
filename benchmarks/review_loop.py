"""What sampling costs the service, and how long an audit of a large folder takes.

python -m benchmarks.review_loop sampling BUNDLE IMAGES
python -m benchmarks.review_loop audit
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.load import build_request, closed_loop, per_second
from sircplus.images.files import walk_images
from tests.support.processes import Server, sircplus
from tests.support.reviews import id_at, write_label, write_note, write_record

CLIENTS, ROUNDS, ROUND_SECONDS = 16, 30, 0.5
RECORDS, CLASSES, HOURS = 100_000, 1000, 30 * 24


def sampling(folder, bundle, images):
    """Two services take short turns, so that the machine's moods hit both alike.

    The margin is for the turns. Two processes also differ by a few percent by themselves.
    """
    requests = [build_request("/v1/predict", path.read_bytes()) for path in walk_images(images)]
    random.Random(0).shuffle(requests)

    def turn(server):
        process = psutil.Process(server.process.pid)
        before = sum(process.cpu_times()[:2])
        replies = closed_loop(server.port, requests, CLIENTS, ROUND_SECONDS)
        return per_second(replies), (sum(process.cpu_times()[:2]) - before) / len(replies)

    with Server(bundle) as plain, Server(bundle, "--review-folder", folder) as keeping:
        rounds = [(turn(plain), turn(keeping)) for _ in range(ROUNDS + 1)][1:]
        kept = keeping.metric("sircplus_review_images_total", result="stored")
        print(f"Kept {kept / keeping.metric('sircplus_decisions_total'):.1%} of the images")
    print(f"Without a folder: {statistics.median(a[0] for a, _ in rounds):,.0f} images a second")
    for place, name in enumerate(("Throughput", "CPU time an image")):
        ratios = [with_folder[place] / without[place] for without, with_folder in rounds]
        margin = 2 * statistics.stdev(ratios) / ROUNDS**0.5
        print(f"{name} with one: × {statistics.mean(ratios):.3f} ± {margin:.3f}")


def audit(folder):
    """Every record has a label, which is the slowest case."""
    chance, classes = random.Random(0), [f"class {number}" for number in range(CLASSES)]
    write_note(folder, classes)
    for number in range(RECORDS):
        key, name = id_at(HOURS * number / RECORDS, number), chance.choice(classes)
        write_record(folder, key, name, *chance.choice([(0.02, "accept"), (0.25, "reject")]))
        write_label(folder, key, name if chance.random() < 0.95 else None)
    started = time.perf_counter()
    sircplus("audit", folder, "--json", folder / "audit.json")
    print(f"`sircplus audit` of {RECORDS:,} records: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["sampling", "audit"])
    parser.add_argument("paths", nargs="*", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"sampling": sampling, "audit": audit}[arguments.what](Path(scratch), *arguments.paths)
