"""A head on a small encoder, which makes it a fast model for the user's classes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from sircplus.arrays import Array
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus_calibration.execution.extraction import Extraction, Features
from sircplus_calibration.fitting.opinion_head import OUTLIER, Embedded, OpinionHead
from sircplus_calibration.fitting.opinion_plan import bank_images
from sircplus_calibration.fitting.study import Graph, Study, validate
from sircplus_calibration.fitting.variant import FittedVariant
from sircplus_calibration.graph.kernel_head import with_kernel_head
from sircplus_calibration.graph.precision import milliseconds_per_image

# Every image is compared with each row, which must stay quick beside so small a network.
_MAX_BANK = 2048
_FEWEST_A_CLASS = 10
_LEAST_SKILL = 0.75  # of the accuracy over all classes
_FOLDS = 4
_MOST_FLATTERY = 4
# Votes lie about between 0 and 1. This much larger, they are logits.
_SCALES = (1, 20)


@dataclass(frozen=True)
class Headed:
    """The graph with its head, and its outputs for the sets that the encoder's were given for.

    `logits` is that head alone, for the encoder's outputs.
    """

    graph: Graph
    sets: dict[str, Features]
    held_out_ranks: Array
    logits: Callable[[Features], Array]
    unlearned: Array


def add_head(
    study: Study,
    graph: Graph,
    sets: dict[str, Features],
    main: FittedVariant,
    extraction: Extraction,
) -> Headed:
    """Fitted on this precision's own features. Each of --outliers is scored as if left out."""
    bank, labels = _bank(study, graph, main, extraction)
    if examples := sets.get("unknown"):
        bank, labels = bank + Embedded.of(examples), np.append(labels, [OUTLIER] * len(examples))
    head = OpinionHead.fit(bank, labels, study.inputs.main.class_count)
    votes = {name: head.votes(Embedded.of(rows)) for name, rows in sets.items()}

    split, truth = study.split, _truth(study, main)
    scale = _scale(votes["validation"][~split.reserved], truth[~split.reserved])
    rows, width, coefficients = (head.tensors[name] for name in ("rows", "width", "coefficients"))
    content = with_kernel_head(graph.content, rows, width, scale * coefficients)
    milliseconds = milliseconds_per_image(content, study.probes, extraction.backend)
    ranks = held_out_ranks(head, Embedded.of(sets["validation"]), truth, ~split.reserved)
    return Headed(
        replace(graph, content=content, milliseconds=milliseconds),
        {name: replace(rows, logits=scale * votes[name]) for name, rows in sets.items()},
        ranks,
        lambda rows: scale * head.votes(Embedded.of(rows)),
        unlearned_classes(head),
    )


def unlearned_classes(head: OpinionHead) -> Array:
    """Those with too few images in the bank, or that it gets right far less often than others."""
    labels = head.tensors["labels"]
    known, count = labels != OUTLIER, len(head.covered)
    right = head.own_answers(head.bank[known]) == labels[known]
    images, hits = (np.bincount(labels[known], weights, count) for weights in (None, right))
    return np.flatnonzero(
        (images < _FEWEST_A_CLASS) | (hits < _LEAST_SKILL * right.mean() * images)
    )


def main_held_out_ranks(study: Study, main: FittedVariant, extraction: Extraction) -> Array:
    """By such heads on the main model's own features, which were trained on those classes."""
    validation = validate(study, main.graph, extraction)
    assert validation is not None
    head = OpinionHead.fit(
        *_bank(study, main.graph, main, extraction), study.inputs.main.class_count
    )
    return held_out_ranks(head, Embedded.of(validation), _truth(study, main), ~study.split.reserved)


def held_out_ranks(head: OpinionHead, images: Embedded, labels: Array, usable: Array) -> Array:
    """Each image's top vote under a head without its class, as a rank among that head's own.

    To such a head on a frozen encoder, the image is of a real unknown class.
    """
    count = min(_FOLDS, int(head.covered.sum()))
    ranks, folds = np.full(len(labels), np.nan), np.cumsum(head.covered) % max(1, count)
    for fold in range(count if count > 1 else 0):
        hidden = ~head.covered | (folds == fold)
        votes, strangers = head.without(hidden).votes(images).max(axis=1), hidden[labels]
        known = np.sort(votes[~strangers & usable])
        ranks[strangers] = (np.searchsorted(known, votes[strangers]) + 0.5) / (len(known) + 1)
    return ranks


def unflattered(main_ranks: Array, encoder_ranks: Array) -> Array:
    """What the main model's ranks would be for classes that it had not been trained on.

    They keep their order, and move halfway up to the encoder's, which has seen no class. But only
    so many times more images pass any bar, so a model that lets none through is believed.
    """
    order = np.argsort(-main_ranks, kind="stable")
    own, encoders = main_ranks[order], -np.sort(-encoder_ranks)
    highest = own.repeat(_MOST_FLATTERY)[: len(own)]
    ranks: Array = np.clip((own + encoders) / 2, own, highest)[order.argsort()]
    return ranks


def _truth(study: Study, main: FittedVariant) -> Array:
    labels = study.split.labels
    return np.where(labels == UNLABELLED, main.scores.validation["predicted"], labels)


def _bank(
    study: Study, graph: Graph, main: FittedVariant, extraction: Extraction
) -> tuple[Embedded, Array]:
    """An image without a label takes the main model's answer."""
    assert study.inputs.train is not None
    train = bank_images(study.inputs.train, _MAX_BANK)
    rows = extraction.collect(graph.content, train.paths, f"{graph.title}: training")
    _, mine, theirs = np.intersect1d(rows.digests, main.leaders.digests, return_indices=True)
    rows, answers = rows.rows(mine), main.leaders.classes[theirs, 0]
    given = train.labels[rows.positions]
    return Embedded.of(rows), np.where(given == UNLABELLED, answers, given)


def _scale(votes: Array, labels: Array) -> float:
    """The factor under which the softmax gives the labels their highest likelihood."""

    def surprise(scale: float) -> float:
        return float(-log_softmax(scale * votes, axis=1)[np.arange(len(labels)), labels].mean())

    return round(float(minimize_scalar(surprise, bounds=_SCALES).x), 1)
