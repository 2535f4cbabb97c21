"""`--second-opinion`: whether its head is kept, at what weight, and in which precisions.

Only the table's fitting rows take part in these choices.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import binomtest

from sircplus.arrays import Array
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus.errors import UsageError
from sircplus.scores.recipe import OPINION_SCORES, VOTE, ScoreTable
from sircplus_calibration.execution.extraction import Extraction
from sircplus_calibration.fitting.confidence.weighing import (
    Accepted,
    Trial,
    accepted_shares,
    unknown_stake,
)
from sircplus_calibration.fitting.context import Context
from sircplus_calibration.fitting.members.classifier import FittedClassifier
from sircplus_calibration.fitting.members.encoder import Automatic, load_encoder
from sircplus_calibration.fitting.members.graph import DroppedError, Graph
from sircplus_calibration.fitting.members.kernel_head import (
    Embedded,
    FittedHead,
    HeadMember,
    bank_images,
    evenly_by_class,
    read_bank,
)
from sircplus_calibration.fitting.members.lineup import Lineups, Opinion, guides, with_head_scores
from sircplus_calibration.fitting.speed.precision import faster_graph, faster_precision
from sircplus_calibration.graph.probes import probe_pixels
from sircplus_calibration.inputs import Images, Inputs
from sircplus_calibration.run_log import RunLog

AUTOMATIC = Automatic("--second-opinion", "vit_small_patch14_dinov2.lvd142m", 126)

_FEWEST_A_CLASS = 5
_FEWEST_RIGHT, _FEWEST_RIGHT_IN_A_FOLD = 20, 10
# With fewer examples in --outliers, held-out classes are judged beside them.
_ENOUGH_EXAMPLES = 20
_JUDGED_IMAGES = 4000
# Of each score with fp32's, over the validation images.
_LEAST_CORRELATION = 0.95
# The head's errors as a share of the model's, and the chance of so few by luck.
_FAR_BETTER, _SIGNIFICANCE = 0.67, 0.01


@dataclass(frozen=True)
class OpinionPlan:
    """The encoder, and the images of its bank. Without `train`, the fitting rows are the bank."""

    graph: Graph
    train: Images | None


def plan_opinion(spec: str, inputs: Inputs, extraction: Extraction) -> OpinionPlan | None:
    """Load the encoder. None, with a warning and no download, if classes have too few images."""
    train, val, log = inputs.train, inputs.val.labels, extraction.log
    val = val[val != UNLABELLED]
    if train and (train.labels != UNLABELLED).any():
        train = bank_images(train)
        banked = train.labels
    elif len(val):
        train, banked = None, val[::2][evenly_by_class(val[::2])]
    else:
        raise UsageError(
            "--second-opinion learns the classes from labelled images. Give --train or --val a "
            "folder for each class, or a CSV of path and label."
        )
    typical = np.median(np.bincount(banked)[banked])
    if typical < _FEWEST_A_CLASS or len(np.unique(banked)) < 2:
        log.warn(
            f"The second opinion was dropped. It needs {_FEWEST_A_CLASS} images each of two "
            f"classes or more, and a typical class has {typical:g} among the {len(banked):,} "
            "that its bank can take."
        )
        return None
    with log.step("Loading the second opinion's encoder"):
        encoder = load_encoder(spec, AUTOMATIC)
        view = encoder.framed_like(inputs.preprocessing)
        probes = probe_pixels(inputs.preprocessing, view)
        graph = Graph.exact(encoder.network(), probes, extraction.backend, view)
    return OpinionPlan(graph, train)


def choose_opinion(
    context: Context, plan: OpinionPlan, main: FittedClassifier, logits: Array
) -> Opinion | None:
    """Fit and weigh the head in fp32. None, with a warning, if it shows no gain.

    `logits` are the main model's, for the table.
    """
    member, log = _fit_member(context, plan), context.log
    right, wrong = guides(member, main)
    if right.sum() < _FEWEST_RIGHT:
        log.warn("The second opinion was dropped: --val has too few images to judge it on.")
        return None
    with log.step("Weighing the second opinion"):
        _point_out_a_better_head(member, main, log)
        outliers, trial = context.table.outliers, _trial(context, member, main, logits)
        weight, before = trial.best_weight(), trial.accepted(0)
    kind = "held-out classes"
    if outliers.sum() >= _ENOUGH_EXAMPLES:  # without the head, the model would use them itself
        kind, alone = "--outliers, each left out", main.columns["confidence"]
        before = accepted_shares(alone[right], alone[wrong], alone[outliers])
    after = trial.accepted(weight or 1)
    found = _findings(trial, kind, before, after)
    if weight is None or trial.gain(before, after) <= 0:
        log.warn(f"The second opinion was dropped, since it gains too little. {found}")
        return None
    log.note(f"The second opinion is kept, with a weight of {weight:g}. {found}")
    if plan.train is None:
        log.warn(
            "The second opinion learned the classes from --val. If its images share sessions or "
            "objects, new ones will be rejected more than promised. Give --train."
        )
    return Opinion(member, weight, main)


def faster_opinion(
    context: Context, plan: OpinionPlan, exact: Opinion, main: FittedClassifier
) -> Opinion | None:
    """The same opinion in a faster precision. None, with a note, unless it follows fp32's."""
    if not (precision := faster_precision(context, plan.graph)):
        return None
    try:
        graph = faster_graph(context, plan.graph, precision)
        member = _fit_member(context, replace(plan, graph=graph))
        judged = np.logical_or(*guides(member, main))
        ours, theirs = (with_head_scores(m, main).rows(judged) for m in (member, exact.member))
        with np.errstate(all="ignore"):
            least = np.min([np.corrcoef(ours[n], theirs[n])[0, 1] for n in OPINION_SCORES])
        if not least >= _LEAST_CORRELATION:
            raise DroppedError(
                f"In {precision}, its scores have a correlation of only {least:.2f} with fp32's."
            )
    except UsageError as reason:
        context.log.note(f"The second opinion stays in fp32. {reason}")
        return None
    return Opinion(member, exact.weight, main)


def with_faster_opinion(lineups: Lineups, opinion: Opinion) -> Lineups:
    """Put it in the lineup of its precision, whose other graphs may stay in fp32."""
    precision = opinion.member.graph.precision
    return lineups | {precision: replace(lineups.get(precision, lineups["fp32"]), opinion=opinion)}


def held_out_classes(
    head: FittedHead, images: Embedded, logits: Array, right: ScoreTable
) -> ScoreTable:
    """Stand-ins for OOD images: the scores of each image under a head that lacks its class.

    Each is answered with the model's best class that is left, and its scores are brought to the
    scale of `right`. The model itself knows the class, so its confidence says nothing: they take
    theirs from the least confident fifth of `right`.
    """
    labels, parts = images.labels, [{name: np.empty(0) for name in OPINION_SCORES}]
    for hidden, smaller in head.class_folds():
        ood, known = hidden[labels], ~hidden[labels] & (logits.argmax(axis=1) == labels)
        if ood.any() and known.sum() >= _FEWEST_RIGHT_IN_A_FOLD:
            scores = smaller.opinion(images, np.where(hidden, -np.inf, logits).argmax(axis=1))
            parts.append({n: _rescaled(s[ood], s[known], right[n]) for n, s in scores.items()})
    table = ScoreTable.join(parts)
    ranks = np.random.default_rng(0).uniform(0, 0.2, len(table[VOTE]))
    return ScoreTable(table | {"confidence": np.quantile(right["confidence"], ranks)})


def _rescaled(values: Array, old: Array, new: Array) -> Array:
    moved: Array = new.mean() + (values - old.mean()) * new.std() / max(old.std(), 1e-9)
    return moved


def _fit_member(context: Context, plan: OpinionPlan) -> HeadMember:
    graph, table = plan.graph, context.table
    outputs = graph.run(table, context.extraction)
    if plan.train:
        bank = read_bank(graph, plan.train, context.extraction)
    else:
        chosen = evenly_by_class(np.where(table.fitting, table.labels, UNLABELLED))
        bank = Embedded.of(outputs, table.labels).rows(chosen)
    with context.log.step(f"{graph.title}: fitting"):
        return HeadMember.fit(graph, table, outputs, bank, context.inputs.main.class_count)


def _trial(context: Context, member: HeadMember, main: FittedClassifier, logits: Array) -> Trial:
    table, columns = context.table, with_head_scores(member, main)
    right, wrong = guides(member, main)
    unknown = [columns.rows(table.outliers)]
    if table.outliers.sum() < _ENOUGH_EXAMPLES:
        labels = table.labels if table.rows.labelled else columns["predicted"]
        used = np.flatnonzero(table.fitting & (labels != UNLABELLED))[:_JUDGED_IMAGES]
        images = replace(member.embedded, labels=labels).rows(used)
        unknown.insert(0, held_out_classes(member.head, images, logits[used], columns.rows(right)))
    stake = unknown_stake(context.target.unknown_share, wrong.sum() / (right | wrong).sum())
    return Trial(columns.rows(right), columns.rows(wrong), ScoreTable.join(unknown), stake)


def _findings(trial: Trial, kind: str, before: Accepted, after: Accepted) -> str:
    counts = (len(table["confidence"]) for table in (trial.wrong, trial.unknown))
    names = "mistakes", f"images of {kind}"
    parts = [
        f"{new:.0%} of {count:,} {what} ({old:.0%} without it)"
        for what, count, old, new in zip(names, counts, before, after, strict=True)
        if count
    ]
    return f"At 95% recall it accepts {', and '.join(parts)}." if parts else "Nothing tests it."


def _point_out_a_better_head(member: HeadMember, main: FittedClassifier, log: RunLog) -> None:
    table = main.table
    used = np.flatnonzero(table.fitting & (table.labels != UNLABELLED))[:_JUDGED_IMAGES]
    head = ~member.head.is_right(member.embedded.rows(used))
    model = main.columns["predicted"][used] != table.labels[used]
    if head.sum() >= _FAR_BETTER * model.sum():
        return
    if binomtest(int((head & ~model).sum()), int((head ^ model).sum())).pvalue < _SIGNIFICANCE:
        log.note(
            f"The encoder's own head gets {1 - head.mean():.1%} of these images right, and your "
            f"model {1 - model.mean():.1%}. A model built on that encoder would serve you better."
        )
