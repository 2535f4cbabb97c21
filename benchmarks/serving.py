"""sircplus beside plain FastAPI, LitServe and BentoML, on the same graph and the same JPEGs.

The servers take turns, round after round, so that a noisy moment hits them all alike.
"""

import io
import random
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.answer_quality import Judged
from benchmarks.contenders import Contender, Tuning, ours, tunings
from benchmarks.load import Reply, closed_loop, per_second
from benchmarks.workspace import Workspace, arguments, print_table
from sircplus.backends.choice import open_backend
from sircplus.bundle.reading import Bundle, read_manifest
from sircplus.process import available_cores
from sircplus_calibration.data.datasets import read_dataset

PARTS = ("int8", "photos", "large", "free")
TASKS = ("imagenet", "fruit", "aerial", "steel")
AUTOMATIC = "sircplus, --fast-model auto"
CLIENTS = (1, 8, 64)

# For each contender's name and number of clients, the replies of each round.
Results = dict[tuple[str, int], list[list[Reply]]]


class Race:
    def __init__(self, rounds: int, seconds: float) -> None:
        self._rounds, self._seconds = rounds, seconds

    def run(
        self, contenders: Sequence[Contender], images: list[bytes], clients: Sequence[int]
    ) -> Results:
        results: Results = defaultdict(list)
        for turn in range(self._rounds):
            shuffled = random.Random(turn).sample(images, len(images))
            for contender in random.Random(turn).sample(contenders, len(contenders)):
                requests = list(map(contender.request, shuffled))
                with contender.awake():
                    for count in clients:
                        replies = closed_loop(contender.port, requests, count, self._seconds)
                        if failed := sum(reply.status != 200 for reply in replies):
                            print(f"{contender.name} failed {failed} requests with {count} clients")
                        results[contender.name, count].append(replies)
        return results


def rate(results: Results, contender: Contender, clients: int) -> float:
    return float(np.median([per_second(replies) for replies in results[contender.name, clients]]))


def best_rate(results: Results, contender: Contender) -> float:
    return max(
        rate(results, contender, clients)
        for name, clients in list(results)
        if name == contender.name
    )


def latency(results: Results, contender: Contender, clients: int, quantile: float = 0.5) -> float:
    rounds = results[contender.name, clients]
    return 1000 * float(
        np.quantile([reply.latency for replies in rounds for reply in replies], quantile)
    )


def report(
    title: str, results: Results, contenders: Sequence[Contender], peers: Sequence[Contender]
) -> None:
    clients = sorted({count for _, count in results})
    best = max(best_rate(results, peer) for peer in peers)
    rows = [
        [
            contender.name,
            *(
                f"{rate(results, contender, count):.1f}; "
                f"{latency(results, contender, count):.1f} / "
                f"{latency(results, contender, count, 0.99):.0f}"
                for count in clients
            ),
            f"{best_rate(results, contender) / best:.2f}×",
            f"{contender.megabytes:.0f}",
            f"{contender.start_seconds:.1f}",
        ]
        for contender in contenders
    ]
    header = [
        "Server",
        *(f"{count} at once" for count in clients),
        "Of best peer",
        "MB",
        "Start, s",
    ]
    print_table(f"{title}: images a second; p50 / p99 in ms", header, rows)


@contextmanager
def started(contenders: Sequence[Contender], image: bytes) -> Iterator[None]:
    with ExitStack() as stack:
        for contender in contenders:
            stack.enter_context(contender.running(image))
        yield


def engine_ceiling(bundle: Path, precision: str, device: str, seconds: float = 4) -> float:
    """Images a second from the network alone, on pixels that are decoded already."""
    opened, backend = Bundle.open(bundle), open_backend(device)
    engine = backend.engine(opened.read(opened.manifest.stages[-1].variants[precision].graph))
    rates = []
    for size in (1, backend.batch_size):
        batch = opened.probes()[0][:1].repeat(size, axis=0)
        list(backend.map(engine.run, [batch]))
        started_at = time.perf_counter()
        turns = iter(lambda end=started_at + seconds / 2: time.perf_counter() < end, False)
        runs = backend.map(lambda _, batch=batch: engine.run(batch), turns)
        rates.append(size * sum(1 for _ in runs) / (time.perf_counter() - started_at))
    return max(rates)


def fastest(candidates: Sequence[Contender], images: list[bytes], clients: int = 16) -> Contender:
    """By a short trial, since the best set-up depends on the graph and on the images."""
    rates = {}
    for candidate in candidates:
        with candidate.running(images[0]):
            trial = Race(rounds=1, seconds=3).run([candidate], images, (clients,))
        rates[candidate.name] = best_rate(trial, candidate)
        print(f"Trial of {candidate.name}: {rates[candidate.name]:.1f} a second", flush=True)
    return max(candidates, key=lambda candidate: rates[candidate.name])


def same_graph(
    space: Workspace, race: Race, setups: list[Tuning], workers: str, tasks: Sequence[str]
) -> None:
    """The peers get the graph that sircplus serves by default. After one task, two are left."""
    device = space.device
    for task in tasks:
        bundle, cascade = space.bundle("default", task=task), space.cascade_bundle(task)
        manifest = read_manifest(bundle)
        judged = Judged.read(space.data / task, manifest)
        peers = [setup.contender(bundle, device, manifest.fastest_precision) for setup in setups]
        own = [ours("sircplus", bundle, device, workers), ours(AUTOMATIC, cascade, device, workers)]
        with started([*peers, *own], judged.known[0]):
            results = race.run([*peers, *own], judged.known, CLIENTS)
            report(f"{task}/test", results, [*peers, *own], peers)
            judged.report(own)
        setups = [setups[at] for at in np.argsort([-best_rate(results, p) for p in peers])[:2]]


def photos(space: Workspace, race: Race, setups: list[Tuning], workers: str) -> None:
    bundle, device = space.default_bundle, space.device
    manifest = read_manifest(bundle)
    faster = list(manifest.operating_points)[-1]
    judged = Judged.read(space.data / "imagenet", manifest)
    images, ood = judged.known, judged.unknown

    peers = [setup.contender(bundle, device) for setup in setups]
    own = [
        ours("sircplus fp32", bundle, device, workers, "--precision=fp32"),
        ours("sircplus", bundle, device, workers),
        ours(AUTOMATIC, space.cascade_bundle(), device, workers),
    ]
    helped = fastest([setup.contender(bundle, device, faster) for setup in setups], images)
    with started([*peers, helped, *own], images[0]):
        results = race.run([*peers, helped, *own], images, CLIENTS)
        report("imagenet/test", results, [*peers, helped, *own], peers)
        quickest = min(latency(results, peer, 1) for peer in peers)
        print(f"\np50 alone, of the best peer's: {latency(results, own[1], 1) / quickest:.2f}×")
        for precision in manifest.operating_points:
            ceiling = engine_ceiling(bundle, precision, device)
            print(f"Bare engine, {precision}: {ceiling:.1f} images a second")

        best_peer = max(peers, key=lambda peer: best_rate(results, peer))
        mixed = images + random.Random(0).sample(ood, len(images))
        field = [best_peer, *own[1:]]
        report("Half OOD", race.run(field, mixed, (8,)), field, [best_peer])

        judged.report([*own, best_peer, helped])


def large(space: Workspace, race: Race, setups: list[Tuning], workers: str) -> None:
    bundle, device = space.default_bundle, space.device
    images = [twelve_megapixels(path) for path in sorted((space.data / "photos").iterdir())[:24]]
    peer, drafting = (
        fastest([setup.contender(bundle, device, draft=draft) for setup in setups], images)
        for draft in (False, True)
    )
    field = [peer, drafting, ours("sircplus", bundle, device, workers)]
    title = f"12-megapixel JPEGs of {np.mean(list(map(len, images))) / 2**20:.1f} MB"
    with started(field, images[0]):
        report(title, race.run(field, images, (1, 8)), field, [peer])


def twelve_megapixels(path: Path) -> bytes:
    """An enlarged photograph, with grain that makes the file as large as a phone's."""
    pixels = np.asarray(Image.open(path).convert("RGB").resize((4000, 3000)))
    grain = np.random.default_rng(0).integers(-7, 8, (3000, 4000, 1), dtype=np.int16)
    stream = io.BytesIO()
    Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(stream, "JPEG", quality=90)
    return stream.getvalue()


def free(space: Workspace, race: Race) -> None:
    bundle, device, cores = space.demo / "bundle", space.device, available_cores()
    images = [path.read_bytes() for path in read_dataset(space.demo / "test").paths]
    peers = [Tuning("FastAPI", workers, 1).contender(bundle, device) for workers in (1, cores)]
    own = [ours(f"sircplus --workers {n}", bundle, device, f"--workers={n}") for n in (1, cores)]
    with started([*peers, *own], images[0]):
        report(
            "A near-free model", race.run([*peers, *own], images, CLIENTS), [*peers, *own], peers
        )


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tasks", nargs="+", default=TASKS, help="for the part `int8`")
    parser.add_argument("--peers", nargs="+", metavar="NAME", help="only these, such as FastAPI")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--seconds", type=float, default=3, help="for each server and number of clients"
    )
    given = parser.parse_args()
    space, race = Workspace(given.data, given.work, given.device), Race(given.rounds, given.seconds)
    setups = tunings(available_cores(), given.device)
    workers = f"--workers={1 if given.device == 'cpu' else setups[0].workers}"
    setups = [setup for setup in setups if not given.peers or setup.server in given.peers]
    if "int8" in given.parts:
        same_graph(space, race, setups, workers, given.tasks)
    if "photos" in given.parts:
        photos(space, race, setups, workers)
    if "large" in given.parts:
        large(space, race, setups, workers)
    if "free" in given.parts:
        free(space, race)


if __name__ == "__main__":
    main()
