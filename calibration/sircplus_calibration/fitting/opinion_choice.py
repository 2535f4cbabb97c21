"""Whether a second opinion is kept, at what weight, and whether in a faster precision too."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import binomtest

from sircplus.arrays import Array
from sircplus.backends.base import Precision
from sircplus.bundle.manifest import SecondOpinion
from sircplus.errors import UsageError
from sircplus.scores.opinion_scores import OPINION_SCORES
from sircplus.scores.recipe import ScoreTable
from sircplus_calibration.execution.extraction import Extraction
from sircplus_calibration.fitting.faster_variant import converted, range_samples
from sircplus_calibration.fitting.opinion import Encoded, Opinion
from sircplus_calibration.fitting.opinion_plan import OpinionPlan, encode
from sircplus_calibration.fitting.opinion_weight import (
    Accepted,
    Trial,
    accepted_shares,
    held_out_classes,
    unknown_stake,
)
from sircplus_calibration.fitting.scoring import join_tables
from sircplus_calibration.fitting.sound_int8 import DroppedError
from sircplus_calibration.fitting.study import Graph, Study, exact_graph, faster_precision
from sircplus_calibration.fitting.variant import FittedVariant, informed
from sircplus_calibration.graph.int8 import encoder_int8
from sircplus_calibration.graph.precision import in_fp16
from sircplus_calibration.run_log import RunLog

_FEWEST_RIGHT = 20
# With fewer examples in --outliers, held-out classes are judged beside them.
_ENOUGH_EXAMPLES = 20
_JUDGED_IMAGES = 4000
# Of each score with fp32's, over the validation images.
_LEAST_CORRELATION = 0.95
# The head's errors as a share of the model's, and the chance of so few by luck.
_FAR_BETTER, _SIGNIFICANCE = 0.67, 0.01


@dataclass(frozen=True)
class Opinions:
    """With the encoder in fp32, and in a faster precision if that was checked and found sound."""

    exact: Opinion
    faster: Opinion | None


def choose_opinions(
    study: Study, plan: OpinionPlan, main: FittedVariant, logits: Array, extraction: Extraction
) -> Opinions | None:
    """None, with a warning, if it shows no gain. `logits` are the main model's for the split.

    Only unreserved rows take part in any of this.
    """
    log, rows = extraction.log, study.split.rows
    outliers = [study.inputs.outliers[at] for at in main.outlier_positions]
    graph = exact_graph(plan.network, "opinion", plan.probes, extraction.backend)
    encoded = encode(study, plan, graph, outliers, extraction)
    if encoded.guides(main.scores.validation, rows)[0].sum() < _FEWEST_RIGHT:
        log.warn("The second opinion was dropped: --val has too few images to judge it on.")
        return None
    with log.step("Weighing the second opinion"):
        _point_out_a_better_head(study, encoded, main, log)
        trial = _trial(study, encoded, main, logits)
        weight, before = trial.best_weight(), _without_it(study, trial, encoded, main)
    if weight is None or trial.gain(before, trial.accepted(weight)) <= 0:
        found = _findings(trial, len(outliers), before, trial.accepted(weight or 1))
        log.warn(f"The second opinion was dropped, since it gains too little. {found}")
        return None
    found = _findings(trial, len(outliers), before, trial.accepted(weight))
    log.note(f"The second opinion is kept, with a weight of {weight:g}. {found}")
    if plan.train is None:
        log.warn(
            "The second opinion learned the classes from --val. If its images share sessions or "
            "objects, new ones will be rejected more than promised. Give --train."
        )

    record = SecondOpinion(model=plan.network.name, preprocessing=plan.view, weight=weight)
    exact, faster = Opinion.fit(record, encoded, trial.right, plan.probes), None
    if precision := faster_precision(study.options, plan.network, extraction.backend):
        try:
            quick = _faster_encoder(study, plan, graph, precision, extraction)
            again = encode(study, plan, quick, outliers, extraction)
            faster = Opinion.fit(record, again, _agreeing(study, again, encoded, main), plan.probes)
        except UsageError as reason:
            log.note(f"The second opinion stays in fp32. {reason}")
    return Opinions(exact, faster)


def with_faster_opinion(
    lineups: dict[Precision, list[FittedVariant]], opinion: Opinion, study: Study
) -> dict[Precision, list[FittedVariant]]:
    """The faster operating point gets this encoder, also where the other networks stay in fp32."""
    precision = opinion.encoded.precision
    stages = lineups.get(precision, lineups["fp32"])
    renamed = (replace(stage, precision=precision) for stage in stages)
    return lineups | {precision: [informed(stage, opinion, study) for stage in renamed]}


def _trial(study: Study, encoded: Encoded, main: FittedVariant, logits: Array) -> Trial:
    rows, recipe, scores = study.split.rows, main.variant.recipe, main.scores
    validation = encoded.table("validation", recipe, scores)
    right, wrong = map(validation.rows, encoded.guides(validation, rows))
    unknown = [encoded.table("unknown", recipe, scores)] if "unknown" in encoded.sets else []
    if len(main.outlier_positions) < _ENOUGH_EXAMPLES:
        labels = rows.labels if rows.labelled else validation["predicted"]
        used = np.flatnonzero(~rows.reserved & (labels >= 0))[:_JUDGED_IMAGES]
        images = encoded.sets["validation"][used]
        unknown.insert(0, held_out_classes(encoded.head, images, labels[used], logits[used], right))
    error_rate = len(wrong["confidence"]) / (len(wrong["confidence"]) + len(right["confidence"]))
    stake = unknown_stake(study.target.unknown_share, error_rate)
    return Trial(right, wrong, join_tables(unknown), stake)


def _without_it(study: Study, trial: Trial, encoded: Encoded, main: FittedVariant) -> Accepted:
    """What the bundle would do instead, which includes its own use of --outliers."""
    if len(main.outlier_positions) < _ENOUGH_EXAMPLES:
        return trial.accepted(0)
    validation = main.scores.validation
    right, wrong = (
        validation["confidence"][g] for g in encoded.guides(validation, study.split.rows)
    )
    return accepted_shares(right, wrong, main.scores.unknown["confidence"])


def _findings(trial: Trial, examples: int, before: Accepted, after: Accepted) -> str:
    mistakes, unknown = (len(table["confidence"]) for table in (trial.wrong, trial.unknown))
    kind = "--outliers, each left out" if examples >= _ENOUGH_EXAMPLES else "held-out classes"
    changes = {
        f"{mistakes:,} mistakes": (mistakes, before.mistakes, after.mistakes),
        f"{unknown:,} images of {kind}": (unknown, before.unknown, after.unknown),
    }
    parts = [
        f"{new:.0%} of {what} ({old:.0%} without it)"
        for what, (count, old, new) in changes.items()
        if count
    ]
    return f"At 95% recall it accepts {', and '.join(parts)}." if parts else "Nothing tests it."


def _point_out_a_better_head(
    study: Study, encoded: Encoded, main: FittedVariant, log: RunLog
) -> None:
    split = study.split
    used = np.flatnonzero(~split.reserved & (split.labels >= 0))[:_JUDGED_IMAGES]
    head = encoded.head.own_answers(encoded.sets["validation"][used]) != split.labels[used]
    model = main.scores.validation["predicted"][used] != split.labels[used]
    if head.sum() >= _FAR_BETTER * model.sum():
        return
    if binomtest(int((head & ~model).sum()), int((head ^ model).sum())).pvalue < _SIGNIFICANCE:
        log.note(
            f"The encoder's own head gets {1 - head.mean():.1%} of these images right, and your "
            f"model {1 - model.mean():.1%}. A model built on that encoder would serve you better."
        )


def _faster_encoder(
    study: Study, plan: OpinionPlan, exact: Graph, precision: Precision, extraction: Extraction
) -> Graph:
    def convert() -> tuple[bytes, float]:
        samples = range_samples(study, plan.looking(extraction))
        return (encoder_int8 if precision == "int8" else in_fp16)(plan.network, samples), 0

    return converted(study, exact, precision, convert, plan.probes, extraction)


def _agreeing(study: Study, faster: Encoded, exact: Encoded, main: FittedVariant) -> ScoreTable:
    """The faster encoder's right rows. Raises `DroppedError` unless its scores follow fp32's."""
    ours, theirs = (
        e.table("validation", main.variant.recipe, main.scores) for e in (faster, exact)
    )
    right, wrong = exact.guides(theirs, study.split.rows)
    with np.errstate(all="ignore"):
        pairs = (
            (ours[name][right | wrong], theirs[name][right | wrong]) for name in OPINION_SCORES
        )
        least = np.min([np.corrcoef(*pair)[0, 1] for pair in pairs])
    if not least >= _LEAST_CORRELATION:
        raise DroppedError(
            f"In {faster.precision}, its scores have a correlation of only {least:.2f} with fp32's."
        )
    return ours.rows(right)
