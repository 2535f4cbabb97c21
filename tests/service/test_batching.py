"""The lanes, which a group of images wakes one after another."""

import queue
import random
import threading
import time
from contextlib import closing
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from sircplus import SelectiveClassifier
from sircplus.backends.cuda import backend as cuda
from sircplus_service.inference.batcher import Batcher, DecodedImage
from sircplus_service.inference.scheduling import FairQueue
from sircplus_service.observability.metrics import Metrics

LANES = 3


@pytest.fixture(scope="module")
def classifier(bundle):
    return SelectiveClassifier.load(bundle, device="cpu", threads=LANES)


@pytest.fixture(scope="module")
def pixels(classifier, samples):
    return {path: classifier.decode(path) for path in samples}


def decoded(classifier, pixels, deliver=lambda place, outcome: None, wanted=True):
    order = SimpleNamespace(classifier=classifier, size=1, is_wanted=wanted, deliver=deliver)
    return DecodedImage(order, 0, pixels, 0)


def test_every_wanted_image_gets_its_own_answer_with_no_later_one_to_wake_a_lane(
    classifier, pixels, samples, answers
):
    chance, delivered = random.Random(0), queue.SimpleQueue()
    wide_or_not = partial(random.Random(1).choice, [1, LANES])

    def image(path, wanted):
        return decoded(classifier, pixels[path], lambda _, a: delivered.put((path, a)), wanted)

    with closing(Batcher(classifier.backend, Metrics(), wide_or_not)) as batcher:
        for _ in range(60):
            due = []
            for _ in range(chance.randint(1, 3)):
                paths = chance.sample(samples, chance.randint(0, 12))
                group = {path: chance.random() < 0.7 for path in paths}
                for each in group.items():
                    batcher.submit(image(*each))
                due += filter(group.get, group)
            found = [delivered.get(timeout=30) for _ in due]
            assert sorted(path for path, _ in found) == sorted(due)
            for path, answer in found:
                assert answer.confidence == pytest.approx(answers[path].confidence, abs=1e-3)
    assert delivered.empty()


@pytest.mark.parametrize(("sent", "patience"), [(4, 600), (3, 0.2)], ids=["enough", "too few"])
def test_a_gpu_waits_for_half_of_what_is_admitted_but_not_for_ever(
    classifier, pixels, accepted, monkeypatch, sent, patience
):
    sizes, classify = queue.SimpleQueue(), classifier.classify
    monkeypatch.setattr(cuda, "_PATIENCE_SECONDS", patience)
    monkeypatch.setattr(classifier, "classify", lambda i, **_: sizes.put(len(i)) or classify(i))
    with closing(Batcher(cuda.CudaBackend(), Metrics(), lambda: 8)) as batcher:
        for _ in range(sent):
            batcher.submit(decoded(classifier, pixels[accepted]))
            time.sleep(0.01 * (sent == 4))  # long enough for a lane that did not wait
        assert sizes.get(timeout=30) == sent


def test_singles_and_batches_take_turns_and_so_do_the_batches():
    waiting = FairQueue()
    for name, size in (("AAAAA", 5), ("BB", 2), ("w", 1), ("x", 1), ("y", 1), ("z", 1)):
        order = Mock(size=size)
        for letter in name:
            waiting.put(order, letter)
    taken = [(waiting.peek(), waiting.pop()) for _ in range(11)]
    assert ["".join(letters) for letters in zip(*taken, strict=True)] == ["wAxByAzBAAA"] * 2
    assert not waiting


def test_one_group_puts_every_lane_to_work(classifier, pixels, accepted, monkeypatch):
    together, classify = threading.Barrier(LANES + 1, timeout=30), classifier.classify

    def classify_together(*arguments, **options):
        together.wait()
        return classify(*arguments, **options)

    monkeypatch.setattr(classifier, "classify", classify_together)
    with closing(Batcher(classifier.backend, Metrics(), lambda: LANES)) as batcher:
        for _ in range(LANES):
            batcher.submit(decoded(classifier, pixels[accepted]))
        together.wait()
