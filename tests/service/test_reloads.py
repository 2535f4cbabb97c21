"""Replacing the bundle while requests are in flight."""

import json
import shutil
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from benchmarks.load import build_request, closed_loop
from sircplus.bundle.reading import Bundle
from sircplus_calibration import retarget
from sircplus_calibration.publishing import publish
from tests.support.processes import Server, wait_until

RELOADS = 20


@pytest.fixture(scope="module")
def releases(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    return [retarget(bundle, out=folder / str(r), recall=r) for r in (0.7, 0.8, 0.9)]


def broken(good, kind):
    """A bundle that publishes like any other, and fails its checks once it is opened."""
    manifest, sources = good.manifest, dict(good.sources)
    graph = manifest.stages[-1].variants["fp32"].graph
    if kind == 0:
        sources[graph] = good.read(graph)[:-1]
    elif kind == 1:
        del sources[graph]
    else:
        manifest = manifest.model_copy(update={"format_version": 99})
    return Bundle(manifest, sources)


@contextmanager
def load(server, samples):
    """Four clients, which keep opening new connections so that they reach every worker."""
    requests = [build_request("/v1/predict", path.read_bytes()) for path in samples]
    replies, stop = [], threading.Event()

    def run():
        while not stop.is_set():
            replies.extend(closed_loop(server.port, requests, clients=4))

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            yield replies
        finally:
            stop.set()
            running.result()


def loads(server):
    return server.log_text.count("Loaded the bundle")


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
@pytest.mark.parametrize(("trigger", "workers"), [("SIGHUP", 1), ("path", 1), ("both", 2)])
def test_twenty_reloads_under_load(releases, samples, tmp_path, trigger, workers):
    path, serving = tmp_path / "bundle", releases[0]
    publish(serving, path)
    interval = 0 if trigger == "SIGHUP" else 0.02
    results = Counter(success=0, failure=0)

    def reloads_counted():
        return all(
            server.metric("sircplus_reloads_total", result=result) == workers * count
            for result, count in results.items()
        )

    with Server(path, "--workers", workers, "--reload-interval", interval) as server:
        wait_until(lambda: loads(server) == workers)
        with load(server, samples) as replies:
            for step in range(1, RELOADS + 1):
                is_broken = step // 2 % 4 == 2  # two in a row, three times
                # With both, every other step reloads what the step before has put there.
                if trigger != "both" or step % 2 == 0 or step == 1:
                    release = releases[step % 3]
                    publish(broken(release, step % 3) if is_broken else release, path)
                    serving = serving if is_broken else release
                if trigger == "SIGHUP" or (trigger == "both" and step % 2 and step > 1):
                    server.process.send_signal(signal.SIGHUP)
                results["failure" if is_broken else "success"] += 1
                wait_until(reloads_counted, interval=0.02)
                assert server.client.get("/readyz").json()["bundle_id"] == serving.manifest.id
                assert server.metric("sircplus_reload_failed") == is_broken
                seen = len(replies)
                wait_until(lambda seen=seen: len(replies) > seen, interval=0.01)

        assert results["failure"] >= 4
        assert {reply.status for reply in replies} == {200}
        answers = [json.loads(reply.body) for reply in replies]
        precision = server.client.get("/v1/model").json()["precision"]
        assert {(answer["bundle_id"], answer["threshold"]) for answer in answers} == {
            (r.manifest.id, r.manifest.operating_points[precision].threshold) for r in releases
        }
        assert all(
            (a["decision"] == "accept") == (a["confidence"] >= a["threshold"]) for a in answers
        )
        for decision, count in Counter(answer["decision"] for answer in answers).items():
            assert server.metric("sircplus_decisions_total", decision=decision) == count
        assert server.metric("sircplus_queue_capacity") == 256 * workers
        assert server.metric("sircplus_bundle_info") == 1
        assert server.metric("sircplus_bundle_info", bundle_id=serving.manifest.id) == 1
        refusals = [line["message"] for line in server.log if line["level"] == "ERROR"]
        assert len(refusals) == workers * results["failure"]
        for cause in ("checksum", "is missing", "newer"):
            assert any(cause in refusal for refusal in refusals)


def test_a_path_may_vanish_and_come_back_as_a_link(releases, tmp_path, image):
    path = tmp_path / "bundle"
    publish(releases[0], path)
    publish(releases[1], tmp_path / "next")
    with Server(path, "--reload-interval", 0.02) as server:
        shutil.rmtree(path)
        wait_until(lambda: server.metric("sircplus_reload_failed"))
        assert server.predict(image).json()["bundle_id"] == releases[0].manifest.id
        path.symlink_to("next")
        wait_until(lambda: server.predict(image).json()["bundle_id"] == releases[1].manifest.id)
