"""What heavy clients cost a small request, and the service's memory with its children's.

Linux only.

python -m benchmarks.heavy_loads BUNDLE [--only WORD]... [--max-memory-mb 2048]
"""

import argparse
import base64
import http.client
import json
import re
import resource
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.heavy_files import heavy_file
from benchmarks.load import HOST, build_request
from benchmarks.workspace import print_table
from tests.support.processes import Server

MEGABYTE = 1 << 20
BATCH = 128
# So that the small request arrives at any moment of the others' work.
PAUSE_SECONDS = 0.03

Files = Callable[[str], bytes]


class Load(NamedTuple):
    """Each request has a client that repeats it. Each of `stalled` is sent once, and left open."""

    requests: list[bytes]
    stalled: tuple[bytes, ...] = ()


def single(body: bytes) -> bytes:
    return build_request("/v1/predict", body)


def as_json(file: bytes) -> bytes:
    return single(b'{"image": "%s"}' % base64.b64encode(file))


def as_form(path: str, files: list[bytes]) -> bytes:
    head = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    body = b"".join(head + file + b"\r\n" for file in files) + b"--edge--\r\n"
    return build_request(path, body, {"Content-Type": "multipart/form-data; boundary=edge"})


def loads(file: Files) -> dict[str, Callable[[], Load]]:
    small = file("small.jpg")
    batch = as_form("/v1/predict/batch", [small] * BATCH)

    def three(name: str) -> Load:
        return Load([single(file(name))] * 3)

    def padded(megabytes: int) -> bytes:
        return small.ljust(megabytes * MEGABYTE, b"\0")

    def stalled(megabytes: int) -> bytes:
        return single(padded(megabytes))[:-1]

    def everything() -> Load:
        names = ["50mp.heic", "50mp.jpg", "50mp.png", "50-scans.jpg", "turned.png", "turned.avif"]
        requests = [single(file(name)) for name in [*names, "turned-smaller.webp"]] * 2
        large = as_json(padded(100))
        requests += [large, large[:-2] + b"!!", as_form("/v1/predict", [padded(100)]), batch] * 2
        return Load(requests, (stalled(100), *[b""] * 1100))

    bombs = ["1000-scans.jpg", "50-scans.jpg", "small-scans.jpg"]
    bombs += ["turned.webp", "turned-smaller.webp", "turned.avif"]
    return {
        **{f"3 × {name}": partial(three, name) for name in [*bombs, "turned.png", "50mp.heic"]},
        "10 × 180 MB of JSON": lambda: Load([as_json(padded(135))] * 10),
        "1 × batches of 128": lambda: Load([batch]),
        "2 × batches of 128": lambda: Load([batch] * 2),
        "160 singles, 1 × batches of 128": lambda: Load([single(small)] * 160 + [batch]),
        "3 stalled uploads of 170 MB": lambda: Load(
            [single(file("50mp.jpg"))], (stalled(170),) * 3
        ),
        "100 stalled uploads of 6 MB": lambda: Load(
            [single(file("50mp.jpg"))], (stalled(6),) * 100
        ),
        "1,100 idle connections": lambda: Load([], (b"",) * 1100),
        "everything at once": everything,
    }


def exchange(connection: socket.socket, request: bytes) -> tuple[int, bytes, float]:
    """The status, the body and the seconds."""
    started = time.perf_counter()
    connection.sendall(request)
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read(), time.perf_counter() - started


def connect(server: Server) -> socket.socket:
    return socket.create_connection((HOST, server.port), timeout=90)


@contextmanager
def running(server: Server, load: Load) -> Iterator[Counter[str]]:
    """Counts the load's answers. Its clients obey Retry-After, and leave without waiting."""
    counts: Counter[str] = Counter()
    stop = threading.Event()

    def repeat(connection: socket.socket, request: bytes) -> None:
        kind = "batch " if request.startswith(b"POST /v1/predict/batch") else ""
        with suppress(OSError, http.client.HTTPException):
            while not stop.is_set():
                status, _, _ = exchange(connection, request)
                counts[f"{kind}{status}"] += 1
                stop.wait(0 if status == 200 else 1)

    with ExitStack() as sockets:
        for content in load.stalled:
            with suppress(OSError):
                sockets.enter_context(connect(server)).sendall(content)
        clients = [(sockets.enter_context(connect(server)), each) for each in load.requests]
        threads = [threading.Thread(target=repeat, args=client) for client in clients]
        for thread in threads:
            thread.start()
        try:
            yield counts
        finally:
            stop.set()
            for thread, (connection, _) in zip(threads, clients, strict=True):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
                thread.join()


def waits(server: Server, request: bytes, seconds: float) -> list[float]:
    """Of one request after another, each on a new connection. One that fails counts as endless."""
    found, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        time.sleep(PAUSE_SECONDS)
        with connect(server) as connection:
            status, _, wait = exchange(connection, request)
        found.append(wait if status == 200 else np.inf)
    return found


def megabytes(processes: list[psutil.Process]) -> int:
    """All that the first has resident, and what the others share with no file."""
    total = processes[0].memory_info().rss
    for child in processes[1:]:
        with suppress(psutil.NoSuchProcess):
            memory = child.memory_info()
            total += memory.rss - memory.shared
    return total // MEGABYTE


def family(server: Server) -> list[psutil.Process]:
    main = psutil.Process(server.process.pid)
    return [main, *main.children(recursive=True)]


@contextmanager
def sampled_megabytes(server: Server) -> Iterator[list[int]]:
    """The service's memory, every 10 ms. Finding its children is slow, and done less often."""
    samples, stop = [megabytes(family(server))], threading.Event()

    def sample() -> None:
        while not stop.is_set():
            processes = family(server)
            for _ in range(10):
                samples.append(megabytes(processes))
                stop.wait(0.01)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        stop.set()
        thread.join()


def beside(server: Server, load: Load, small: bytes, seconds: float) -> list[object]:
    usual = np.median(waits(server, small, 1.5))
    with sampled_megabytes(server) as memory, running(server, load) as counts:
        found = waits(server, small, seconds)
        answers = ", ".join(f"{count} × {status}" for status, count in sorted(counts.items()))
    median, slow = np.percentile(found, [50, 95], method="higher")
    peak, started = max(memory), time.perf_counter()
    server.process.terminate()
    assert server.process.wait() == 0
    return [
        f"{1000 * usual:.0f} ms",
        f"{median / usual:.1f}",
        f"{slow / usual:.1f}",
        f"{np.isfinite(found).sum()} of {len(found)}",
        answers,
        peak,
        f"{time.perf_counter() - started:.1f} s",
    ]


def alone(server: Server, file: Files) -> Iterator[list[object]]:
    names = ["50mp.jpg", "50mp.heic", "50mp.png", "turned.png", "turned.webp"]
    requests = {name: single(file(name)) for name in [*names, "1000-scans.jpg", "144mp.png"]}
    requests["50mp.png in a form"] = as_form("/v1/predict", [file("50mp.png")])
    requests["50mp.png in JSON"] = as_json(file("50mp.png"))
    requests["201 MB"] = single(bytes(201 * MEGABYTE))
    for name, request in requests.items():
        with sampled_megabytes(server) as samples, connect(server) as connection:
            status, body, seconds = exchange(connection, request)
        limit = re.search(
            r"[a-z]+(-[a-z]+)+|CPU time|MB that its size allows", json.loads(body).get("error", "")
        )
        server.client.get("/healthz")  # by now the request has been cleared away
        memory = [max(samples), megabytes(family(server))]
        size = f"{len(request) / MEGABYTE:.1f}"
        yield [name, size, status, limit[0] if limit else "", f"{seconds:.2f}", *memory]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options are passed to `sircplus serve`."
    )
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--work", type=Path, default=Path(".benchmarks"), help="for the files")
    parser.add_argument("--seconds", type=float, default=12, help="for each load")
    parser.add_argument("--only", action="append", help="`alone`, or a word of a load's name")
    parser.add_argument("--small", default="small.jpg", choices=["small.jpg", "small.png"])
    arguments, options = parser.parse_known_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 4096), most_files))
    file = partial(heavy_file, folder=arguments.work / "heavy")

    def is_chosen(name: str) -> bool:
        return any(word in name for word in arguments.only or [""])

    def rows() -> Iterator[list[object]]:
        for name, make in loads(file).items():
            if is_chosen(name):
                load, small = make(), single(file(arguments.small))
                with Server(arguments.bundle, *options) as server:
                    yield [name, *beside(server, load, small, arguments.seconds)]

    if is_chosen("alone"):
        with Server(arguments.bundle, *options) as server:
            header = ["Request", "MB", "Status", "Limit named", "Seconds", "Peak MB", "MB after"]
            print_table(f"Alone, from {megabytes(family(server))} MB", header, alone(server, file))
    header = ["Load", "Usual wait", "Median ÷ usual", "p95 ÷ usual", "Answered", "The load got"]
    print_table("A small request beside each load", [*header, "Peak MB", "SIGTERM"], rows())


if __name__ == "__main__":
    main()
