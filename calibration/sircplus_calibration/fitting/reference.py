"""The statistics of one graph, and scores for rows that those statistics have not seen."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from sircplus.arrays import Array, Tensors
from sircplus.backends.base import Backend
from sircplus.parallel import threaded_map
from sircplus.scores import Parameters
from sircplus.scores.recipe import ScoreTable
from sircplus.statistics import Statistics
from sircplus_calibration.fitting.scoring import Scorer, join_tables
from sircplus_calibration.fitting.statistics import StatisticsFit, neighbours_for
from sircplus_calibration.fitting.study import Extracted, Study
from sircplus_calibration.fitting.sums import TrainingSums

FOLDS = 5
NO_FOLD = -1
_DECOMPOSITIONS, _WIDEST_TOGETHER = 4, 2048


@dataclass(frozen=True)
class Reference:
    """`groups` are served. Without training rows, the unreserved validation rows stand in.

    A row scored against a bank that holds it looks too familiar, and the service would then
    reject far more than promised. So each stand-in is in one of `folds`, and is scored against
    the statistics `without` it.
    """

    groups: Mapping[str, Tensors]
    parameters: Parameters
    folds: Array
    without: Callable[[int], Statistics]


def fit_reference(study: Study, head: Tensors, outputs: Extracted, backend: Backend) -> Reference:
    """Every group of statistics, and the scores' settings that suit them."""
    split, (class_count, length) = study.split, head["weight"].shape
    examples = outputs.known.features if outputs.known else None
    folds = np.full(len(split.labels), NO_FOLD)
    if not outputs.training.count:
        folds[~split.reserved] = np.arange((~split.reserved).sum()) % FOLDS

    def of_stand_ins(left_out: int) -> StatisticsFit:
        used = (folds != NO_FOLD) & (folds != left_out)
        rows = outputs.validation.rows(used)
        sums = TrainingSums(class_count, length, study.options.bank_size)
        sums.add(rows.digests, rows.logits, rows.features, split.labels[used])
        return StatisticsFit(sums.finish(), head, examples)

    if outputs.training.count:
        whole = StatisticsFit(outputs.training, head, examples)
    else:
        whole = of_stand_ins(NO_FOLD)
    # One decomposition gains little from more cores, so they run side by side where memory allows.
    together = min(backend.threads, _DECOMPOSITIONS) if length <= _WIDEST_TOGETHER else 1
    with threadpool_limits(backend.threads // together, user_api="blas"):
        fitted = threaded_map(whole.statistics.load, whole.groups, together)
        groups = dict(zip(whole.groups, fitted, strict=True))
    scaled = Parameters(neighbours=neighbours_for(len(groups["bank"]["rows"]), class_count))
    return Reference(
        groups,
        scaled.model_copy(update=study.options.score_overrides),
        folds,
        lambda fold: (whole if fold == NO_FOLD else of_stand_ins(fold)).statistics,
    )


def score_unseen(
    study: Study, reference: Reference, outputs: Extracted, names: list[str], backend: Backend
) -> dict[str, ScoreTable]:
    """Tables for `validation`, `probes` and `synthetic`, and for `known` if there are any."""
    sets = {"validation": (outputs.validation, reference.folds)}
    for name, rows in (("probes", outputs.probes), ("known", outputs.known)):
        if rows:
            sets[name] = rows, np.full(len(rows), NO_FOLD)
    if study.synthetic and outputs.synthetic:  # each is as close to its source as a copy would be
        sources = reference.folds[~study.split.reserved][study.synthetic.sources]
        sets["synthetic"] = outputs.synthetic, sources

    parts: dict[str, list[Tensors]] = {name: [] for name in sets}
    for fold in np.unique(np.append(reference.folds, NO_FOLD)):
        scorer = Scorer(reference.without(fold), reference.parameters, backend)
        for name, (rows, folds) in sets.items():
            if (chosen := folds == fold).any():
                own = rows if chosen.all() else rows.rows(chosen)
                parts[name].append(scorer.table(own.outputs, names))
    tables = {
        name: join_tables(parts[name]).rows(folds.argsort(kind="stable").argsort())
        for name, (_, folds) in sets.items()
    }
    return {"synthetic": tables["probes"].rows(np.arange(0))} | tables
