"""`--fast-model auto`: a first stage from each candidate, and the one that saves most time.

An encoder gets a kernel head, as a second opinion does. Here the head goes into the graph, and its
votes are the logits.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from sircplus.arrays import Array, Statistics
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus.members import Classifier
from sircplus.scores import Parameters
from sircplus.scores.recipe import Recipe
from sircplus_calibration.execution.extraction import Features
from sircplus_calibration.fitting.confidence.recipes import fit_secondary
from sircplus_calibration.fitting.context import Context
from sircplus_calibration.fitting.members.classifier import FittedClassifier, kept_columns
from sircplus_calibration.fitting.members.graph import DroppedError, Graph
from sircplus_calibration.fitting.members.kernel_head import (
    Embedded,
    FittedHead,
    HeadMember,
    bank_images,
    read_bank,
)
from sircplus_calibration.fitting.members.lineup import Lineups
from sircplus_calibration.fitting.members.training import TopClasses
from sircplus_calibration.fitting.speed.cascade import cascade_milliseconds
from sircplus_calibration.fitting.speed.precision import Fidelity, faster_graph
from sircplus_calibration.fitting.table import PROBE, by_group
from sircplus_calibration.fitting.thresholds.exit import HELD_OUT_RANK, rank_column
from sircplus_calibration.graph.kernel_head import with_kernel_head
from sircplus_calibration.graph.network import Network

# Scores of the logits alone need no statistics, and take next to no time.
_PRIMARY, _SECONDARY = "msp", "max_logit"
# Of the main model's time. A smaller saving may be the timer's noise, and is not worth a network.
_WORTH_KEEPING = 0.9
# Every image is compared with each row, which must stay quick beside so small a network.
_MAX_BANK = 2048
_FEWEST_A_CLASS = 10
_LEAST_SKILL = 0.75  # of the accuracy over all classes
_MOST_OPTIMISM = 4
# Votes lie about between 0 and 1. This much larger, they are logits.
_SCALES = (1, 20)


def automatic_cascades(context: Context, candidates: list[Network], lineups: Lineups) -> Lineups:
    """Put the candidate that is quickest in the served precision in front of each lineup.

    If none saves time within the limits on quality, the lineups stay as they are.
    """
    *_, served = lineups.values()
    builder, main = _Builder(context, served.main), served.main.graph
    best, best_time = None, _WORTH_KEEPING * main.milliseconds
    for network in candidates:
        # The next is about twice as slow, so it cannot win once the main model is so little used.
        if best and best_time < 2 * best[1].graph.milliseconds:
            break
        stages = list(builder.stages(network))
        for stage in stages:
            if (time := cascade_milliseconds(context, served.behind(stage))) < best_time:
                best, best_time = (stages[0], stage), time
    if best is None:
        context.log.note(
            "--fast-model auto was dropped: no candidate answers enough images within the limits "
            "on quality to save time."
        )
        return lineups
    context.log.note(
        f"--fast-model auto chose {best[1].graph.title}. The networks take {best_time:.1f} ms for "
        f"an average image here, against {main.milliseconds:.1f} ms without it."
    )
    return {"fp32": lineups["fp32"].behind(best[0]), main.precision: served.behind(best[1])}


@dataclass(frozen=True)
class _Builder:
    context: Context
    main: FittedClassifier

    def stages(self, network: Network) -> Iterator[FittedClassifier]:
        """A first stage in fp32, and then in the main model's precision, as far as each works."""
        context, main = self.context, self.main.graph
        fit = self._of_classifier if network.head else self._of_encoder
        with suppress(DroppedError):
            exact = Graph.exact(network, main.probes, context.extraction.backend)
            stage, logits = fit(exact, exact.run(context.table, context.extraction))
            yield stage
            if main.precision != "fp32":
                fidelity = Fidelity(stage.top[0], logits=logits)
                faster = faster_graph(context, exact, main.precision, fidelity)
                yield fit(faster, faster.run(context.table, context.extraction))[0]

    def _of_classifier(
        self, graph: Graph, outputs: Features
    ) -> tuple[FittedClassifier, Callable[[Features], Array]]:
        """The stage, and what gives its logits from the candidate's outputs.

        The top logit falls for OOD images, so it counts for all images and not only in the tail.
        A head's top vote falls with the distance from its bank, and counts most.
        """
        table, backend = self.context.table, self.context.extraction.backend
        member = Classifier(Statistics(lambda group: {}), Parameters(), backend)
        scores = member.scores(outputs.outputs, [_PRIMARY, _SECONDARY])
        fitting = scores.rows(table.fitting)
        slope = 1 if graph.network.head else 4 * float(fitting.log_gap(_PRIMARY).std())
        secondary = fit_secondary(_SECONDARY, fitting[_SECONDARY], offset=-2, slope=slope or 1)
        recipe = Recipe(primary=_PRIMARY, secondaries=(secondary,) if secondary else ())
        columns, top = kept_columns(recipe, scores), [TopClasses.of(outputs)]
        return FittedClassifier(graph, table, recipe, columns, top=top), lambda rows: rows.logits

    def _of_encoder(
        self, graph: Graph, outputs: Features
    ) -> tuple[FittedClassifier, Callable[[Features], Array]]:
        """The same for an encoder, whose head is fitted on this precision's own features."""
        table, extraction = self.context.table, self.context.extraction
        classes = self.context.inputs.main.class_count
        member = HeadMember.fit(graph, table, outputs, self._bank(graph), classes)
        head, embedded = member.head, member.embedded
        votes = by_group(table.roles, lambda at: {"votes": head.votes(embedded.rows(at))})["votes"]
        scale = _scale(votes[table.fitting], self._truth[table.fitting])
        rows, width, coefficients = (head.tensors[n] for n in ("rows", "width", "coefficients"))
        content = with_kernel_head(graph.content, rows, width, scale * coefficients)
        logits = scale * votes
        logits[table.roles == PROBE] = extraction.run(content, graph.probes).logits  # as served
        headed = replace(graph, content=content).timed(extraction.backend)
        stage, _ = self._of_classifier(headed, replace(outputs, logits=logits))
        stage.columns[HELD_OUT_RANK] = rank_column(self._both_ranks(member, outputs), table)
        return stage, lambda new: scale * head.votes(Embedded.of(new, np.zeros(len(new))))

    def _both_ranks(self, member: HeadMember, outputs: Features) -> Array:
        """How held-out classes rank under this head, and under the main model.

        A class that the head has not learned is like a held-out one to it. But the main model knows
        that class, so every early answer for it is a new mistake, which --val may not show.
        """
        own, unlearned = self._ranks(member.head, outputs), unlearned_classes(member.head)
        log, graph = self.context.log, member.graph
        if np.isnan(own).all():
            log.note("--fast-model auto needs a few images each of two classes or more in --train.")
            raise DroppedError
        if not len(unlearned):
            return np.column_stack([own, debiased_ranks(self._main_ranks, own)])
        if graph.precision == "fp32":
            log.note(
                f"{graph.network.name} cannot learn {len(unlearned):,} class(es) from --train, "
                f"such as {self.context.inputs.classes.names[unlearned[0]]!r}, so it may answer "
                "far less. More images of them would help."
            )
        return np.column_stack([own, np.zeros_like(own)])

    @cached_property
    def _main_ranks(self) -> Array:
        graph, context = self.main.graph, self.context
        head = FittedHead(self._bank(graph), context.inputs.main.class_count)
        return self._ranks(head, graph.run(context.table, context.extraction))

    def _ranks(self, head: FittedHead, outputs: Features) -> Array:
        table = self.context.table
        images = Embedded.of(outputs, self._truth).rows(table.validation)
        return held_out_ranks(head, images, ~table.rows.held_out)

    @property
    def _truth(self) -> Array:
        """Each row's label, or else the main model's answer."""
        labels = self.context.table.labels
        return np.where(labels == UNLABELLED, self.main.columns["predicted"], labels)

    def _bank(self, graph: Graph) -> Embedded:
        """Training images for a head. One without a label takes the main model's answer."""
        train, top = self.context.inputs.train, TopClasses.join(self.main.top)
        assert train is not None
        bank = read_bank(graph, bank_images(train, _MAX_BANK), self.context.extraction)
        _, mine, theirs = np.intersect1d(bank.digests, top.digests, return_indices=True)
        bank, answers = bank.rows(mine), top.classes[theirs, 0]
        return replace(bank, labels=np.where(bank.labels == UNLABELLED, answers, bank.labels))


def unlearned_classes(head: FittedHead) -> Array:
    """The classes with too few images in the bank, or that the head gets right far too seldom."""
    known = head.bank.rows(head.bank.labels != UNLABELLED)
    right = head.is_right(known)
    hits = np.bincount(known.labels, right, len(head.counts))
    unskilled = hits < _LEAST_SKILL * right.mean() * head.counts
    return np.flatnonzero((head.counts < _FEWEST_A_CLASS) | unskilled)


def held_out_ranks(head: FittedHead, images: Embedded, usable: Array) -> Array:
    """Each image's top vote under a head without its class, as a rank among that head's own."""
    ranks = np.full(len(images), np.nan)
    for hidden, smaller in head.class_folds():
        votes, ood = smaller.votes(images).max(axis=1), hidden[images.labels]
        known = np.sort(votes[~ood & usable])
        ranks[ood] = (np.searchsorted(known, votes[ood]) + 0.5) / (len(known) + 1)
    return ranks


def debiased_ranks(main_ranks: Array, encoder_ranks: Array) -> Array:
    """Estimate how the main model would rank classes that it was never trained on.

    It was trained on the held-out classes, so it tells them apart too well. Each rank therefore
    moves halfway up to the encoder's. The move is capped, so that at most four times as many images
    pass any threshold, and a model that lets none pass is believed.
    """
    order = np.argsort(-main_ranks, kind="stable")
    own, encoders = main_ranks[order], -np.sort(-encoder_ranks)
    highest = own.repeat(_MOST_OPTIMISM)[: len(own)]
    ranks: Array = np.clip((own + encoders) / 2, own, highest)[order.argsort()]
    return ranks


def _scale(votes: Array, labels: Array) -> float:
    """The factor under which the softmax gives the labels their highest likelihood."""

    def log_loss(scale: float) -> float:
        return float(-log_softmax(scale * votes, axis=1)[np.arange(len(labels)), labels].mean())

    return round(float(minimize_scalar(log_loss, bounds=_SCALES).x), 1)
