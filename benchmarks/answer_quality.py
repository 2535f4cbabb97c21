"""The quality of the answers that a server gave over HTTP, against a reference server's."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.contenders import Contender
from benchmarks.load import Reply, closed_loop
from benchmarks.workspace import print_table
from sircplus.arrays import Array
from sircplus.bundle.manifest import Manifest
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.data.datasets import read_dataset, read_named_sets
from sircplus_calibration.evaluation.bootstrap import resampled_counts
from sircplus_calibration.evaluation.metrics import Accepted, Costs, Sweep, image_shares

FIGURES = ("Top-1", "Accepted, right", "Accepted, wrong", "OOD accepted", "Risk@95 × 100")
_DRAWS = 1000


@dataclass(frozen=True)
class Served:
    """`sets` is 0 for ID images, and counts the OOD sets from 1."""

    correct: Array
    accepted: Array
    confidence: Array
    sets: Array

    @classmethod
    def of(cls, replies: Sequence[Reply], labels: Array, sets: Array) -> "Served":
        """A peer accepts everything. Its confidence is its softmax probability."""
        answers = [json.loads(reply.body) for reply in sorted(replies)]
        answers = [answer[0] if isinstance(answer, list) else answer for answer in answers]
        predicted = [answer.get("prediction", answer)["class_index"] for answer in answers]
        return cls(
            correct=np.array(predicted) == labels,
            accepted=np.array([answer.get("decision") != "reject" for answer in answers]),
            confidence=np.array([a.get("confidence", a.get("probability")) for a in answers]),
            sets=sets,
        )

    def figures(self, counts: Array) -> Array:
        """In percent, for each draw; `counts` says how often a draw holds each image."""
        shares = image_shares(self.correct, self.sets)
        answered = Accepted(*((counts * self.accepted) @ share for share in shares))
        risk = (
            Sweep(self.confidence, self.correct, self.sets)
            .curve(counts)
            .risk_at_95(Costs(0.5, 0.5))
        )
        return 100 * np.array(
            [counts @ shares[0], answered.right, answered.wrong, answered.ood, risk]
        )

    def cells(self, reference: "Served") -> list[str]:
        """Each figure, with the paired 95% interval of its difference from the reference's."""
        values = self.figures(np.ones((1, len(self.sets))))[:, 0]
        if self is reference:
            return [f"{value:.1f}" for value in values]
        counts = resampled_counts(self.sets, _DRAWS)
        lows, highs = np.quantile(
            self.figures(counts) - reference.figures(counts), [0.025, 0.975], axis=1
        )
        return [
            f"{v:.1f} ({low:+.1f} to {high:+.1f})"
            for v, low, high in zip(values, lows, highs, strict=True)
        ]


@dataclass(frozen=True)
class Judged:
    """A task's `test` and `ood` files. `labels` and `sets` are for both, in that order."""

    known: list[bytes]
    unknown: list[bytes]
    labels: Array
    sets: Array

    @classmethod
    def read(cls, task: Path, manifest: Manifest) -> "Judged":
        test, ood_sets = read_dataset(task / "test"), list(read_named_sets(task / "ood").values())
        known = [path.read_bytes() for path in test.paths]
        unknown = [path.read_bytes() for paths in ood_sets for path in paths]
        sets = np.repeat(np.arange(1 + len(ood_sets)), [len(known), *map(len, ood_sets)])
        labels = np.append(Classes.of_bundle(manifest).indices(test), np.full(len(unknown), -1))
        return cls(known, unknown, labels, sets)

    def report(self, contenders: Sequence[Contender]) -> None:
        """Send every image to each running server. The first is the reference."""
        served = []
        for contender in contenders:
            requests = list(map(contender.request, self.known + self.unknown))
            with contender.awake():
                replies = closed_loop(contender.port, requests, 8)
            served.append(Served.of(replies, self.labels, self.sets))
        print_table(
            "Quality in % (95% interval of the difference from the first row)",
            ["Server", *FIGURES],
            [[c.name, *s.cells(served[0])] for c, s in zip(contenders, served, strict=True)],
        )
