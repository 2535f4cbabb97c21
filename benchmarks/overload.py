"""What the service does at ten times its capacity, with corrupt uploads and clients that leave.

python -m benchmarks.overload BUNDLE IMAGES
"""

import argparse
import asyncio
import json
import random
import resource
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.load import NO_ANSWER, Client, Reply, build_request, closed_loop, per_second
from sircplus.images.files import walk_images
from tests.support.processes import Server, wait_until

IMAGES = 200
CAPACITY_CLIENTS = 16
CORRUPT_SHARE = DISCONNECT_SHARE = 0.05
TICK_SECONDS = 0.005
PROBE_SECONDS = 0.05
MEMORY_SAMPLES = 12
# Levelled off: the last third's peak is within this factor of the middle third's.
MEMORY_GROWTH = 1.05

Counts = Counter[tuple[str, str]]


@dataclass
class Run:
    """What the clients saw."""

    started: float
    seconds: float
    sent: int = 0
    abandoned: int = 0
    replies: list[Reply] = field(default_factory=list)
    probes: list[Reply] = field(default_factory=list)
    probes_sent: int = 0
    megabytes: list[float] = field(default_factory=list)


async def overload(server: Server, images: list[bytes], rate: float, seconds: float) -> Run:
    """Poisson arrivals that never wait for an answer. Each probe opens its own connection."""
    halves = [image[: len(image) // 2] for image in images]
    client = Client(server.port, [build_request("/v1/predict", body) for body in images + halves])
    prober = Client(server.port, [build_request("/healthz")], keep_alive=False)
    service, chance = psutil.Process(server.process.pid), random.Random(0)
    run, due = Run(time.perf_counter(), seconds), 0.0
    while (now := time.perf_counter() - run.started) < seconds:
        while due <= now:
            due += chance.expovariate(rate)
            index, kind = chance.randrange(len(images)), chance.random()
            if kind < DISCONNECT_SHARE:
                client.abandon(index)
                run.abandoned += 1
            else:
                client.send(index + len(images) * (kind < DISCONNECT_SHARE + CORRUPT_SHARE))
                run.sent += 1
        if now >= run.probes_sent * PROBE_SECONDS:
            prober.send(0)
            run.probes_sent += 1
        if now >= len(run.megabytes) * seconds / MEMORY_SAMPLES:
            processes = [service, *service.children()]
            run.megabytes.append(sum(p.memory_info().rss for p in processes) / 2**20)
        await asyncio.sleep(TICK_SECONDS)
    run.replies, run.probes = await client.finish(), await prober.finish()
    return run


def service_counts(server: Server) -> Counts:
    labels = {
        "sircplus_requests_total": "status",
        "sircplus_decisions_total": "decision",
        "sircplus_errors_total": "code",
    }
    counts: Counts = Counter()
    for family in text_string_to_metric_families(server.client.get("/metrics").text):
        for sample in family.samples:
            if label := labels.get(sample.name):
                counts[label, sample.labels[label]] += int(sample.value)
    return counts


def client_counts(replies: list[Reply]) -> Counts:
    counts: Counts = Counter()
    for reply in replies:
        if reply.status != NO_ANSWER:
            label = "decision" if reply.status == 200 else "code"
            counts["status", str(reply.status)] += 1
            counts[label, json.loads(reply.body)[label]] += 1
    return counts


def counters_agree(counted: Counts, tally: Counts, abandoned: int) -> bool:
    """A client that left saw no outcome, so the service must count exactly one more for each."""
    extra = counted - tally
    requests = sum(count for (label, _), count in extra.items() if label == "status")
    return not tally - counted and requests == extra.total() - requests == abandoned


def report(run: Run, capacity: float, counted: Counts) -> bool:
    end = run.started + run.seconds
    unanswered = run.sent - sum(reply.status != NO_ANSWER for reply in run.replies)
    answers = [reply for reply in run.replies if reply.status == 200]
    goodput = sum(reply.sent_at + reply.latency <= end for reply in answers) / run.seconds
    green = [probe.latency for probe in run.probes if probe.status == 200]
    health = np.percentile(green + [np.inf] * (run.probes_sent - len(green)), 99, method="higher")
    _, middle, last = (third.max() for third in np.array_split(run.megabytes, 3))
    tally = client_counts(run.replies)

    offered = (run.sent + run.abandoned) / run.seconds
    print(f"Offered: {offered:.1f} a second for {run.seconds:g} s, {offered / capacity:.1f} times")
    if answers:
        print(f"Median time to an answer: {np.median([r.latency for r in answers]):.2f} s")
    print("Memory over time, MB:", *(f"{size:.0f}" for size in run.megabytes))
    print(f"\n{'':30}{'service':>9}{'client':>9}")
    for key in sorted((counted + tally).keys(), reverse=True):
        print(f"{' '.join(key):30}{counted[key]:9}{tally[key]:9}")
    print(f"{'left before an answer':39}{run.abandoned:9}\n")
    checks = {
        f"Unanswered requests: {unanswered} of {run.sent}": unanswered == 0,
        f"Peak memory: {middle:.0f} MB in the middle third, {last:.0f} MB in the last": (
            last <= MEMORY_GROWTH * middle
        ),
        f"/healthz p99: {1000 * health:.0f} ms, of {run.probes_sent} probes": health <= 0.2,
        f"Goodput: {goodput:.1f} a second, {goodput / capacity:.0%} of capacity": (
            goodput > 0.8 * capacity
        ),
        "Counters against the tally and the clients that left": counters_agree(
            counted, tally, run.abandoned
        ),
    }
    for text, passed in checks.items():
        print("ok  " if passed else "FAIL", text)
    return all(checks.values())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options are passed to `sircplus serve`."
    )
    parser.add_argument("bundle", type=Path)
    parser.add_argument("images", type=Path, help="a folder of images")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--capacity-seconds", type=float, default=15)
    parser.add_argument("--factor", type=float, default=10)
    arguments, serve_options = parser.parse_known_args()
    if not (paths := list(walk_images(arguments.images))):
        parser.error(f"There are no images in {arguments.images}.")
    images = [path.read_bytes() for path in random.Random(0).sample(paths, min(IMAGES, len(paths)))]
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))

    with Server(arguments.bundle, *serve_options) as server:
        requests = [build_request("/v1/predict", image) for image in images]
        closed_loop(server.port, requests, CAPACITY_CLIENTS, 1)  # to warm up
        replies = closed_loop(server.port, requests, CAPACITY_CLIENTS, arguments.capacity_seconds)
        capacity = per_second(replies)
        print(f"Capacity: {capacity:.1f} images a second, with {CAPACITY_CLIENTS} clients")
        before = service_counts(server)
        run = uvloop.run(overload(server, images, arguments.factor * capacity, arguments.seconds))
        wait_until(lambda: server.metric("sircplus_queue_images") == 0)
        passed = report(run, capacity, service_counts(server) - before)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
