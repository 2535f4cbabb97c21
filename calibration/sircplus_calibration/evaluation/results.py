"""The results of `evaluate` and `compare`, and how their shares are written. Null is undefined."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from sircplus.backends.base import Precision
from sircplus.bundle.manifest import Prices, Rate, Target
from sircplus.scores import Parameters

SERVED = "served"
FlipKind = Literal["now_wrong", "right_lost", "wrong_avoided", "now_right"]

UNDEFINED = "–"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Separation(_Record):
    """How well a score tells one OOD set from the correctly classified images."""

    auroc: float | None
    fpr_at_95: float | None


class ScoreFigures(_Record):
    """One score's metrics, with bootstrap intervals. The OOD ones are means over the sets."""

    wrong_auroc: Rate | None
    wrong_fpr_at_95: Rate | None
    ood_auroc: Rate | None
    ood_fpr_at_95: Rate | None
    risk_at_95: Rate | None
    risk_at_95_minus_served: Rate | None
    aurr: Rate | None
    aurc: float
    augrc: float
    ood_sets: dict[str, Separation]


class AtThreshold(_Record):
    """What the service would do. Shares have exact intervals; the risk's is from the bootstrap.

    `accepted_error` is among ID images. `accepted_error_with_unknown`, `risk` and `cost` count OOD
    images too, as a share 1 − α of traffic.
    """

    threshold: float
    coverage: Rate
    error_without_rejection: Rate
    accepted_error: Rate | None
    accepted_error_with_unknown: Rate | None
    cost: Rate | None
    recall: Rate | None
    early_exit_rate: Rate | None
    ood_accepted: dict[str, Rate]
    risk: Rate | None
    risk_without_rejection: float


class ClassFigures(_Record):
    """One class at the threshold. `accepted_error` is among its own images that were answered;
    `error_when_said` is among the answers that name it. Both count ID images only."""

    index: int
    name: str
    images: int
    rejected: int
    recall: float | None
    accepted_error: float | None
    said: int
    error_when_said: float | None


class Quarter(_Record):
    """Images of similar `chance_right`: its mean, and the share of them that is right."""

    images: int
    stated: float
    right: Rate


class SetFacts(_Record):
    name: str
    images: int
    unreadable: int
    used_in_calibration: int


class Mistake(_Record):
    """A wrong answer. `label` is null for an OOD image, and `path` for one of the Noise set."""

    set: str
    path: str | None
    label: str | None
    predicted: str
    confidence: float
    accepted: bool


class Gate(_Record):
    limit: float
    risk: float | None
    passed: bool


class Evaluation(_Record):
    """What `evaluate` finds. The served score and the classes rejected most come first."""

    bundle_id: str
    created: str
    precision: Precision
    device: str
    served_score: str
    target: Target
    alpha: float
    beta: float
    prices: Prices | None
    parameters: Parameters
    bootstrap_draws: int
    id_set: SetFacts
    ood_sets: list[SetFacts]
    at_threshold: AtThreshold
    reliability: list[Quarter]
    advice: list[str] = []
    gate: Gate | None
    scores: dict[str, ScoreFigures]
    skipped_scores: dict[str, str]
    classes: list[ClassFigures]
    mistakes: list[Mistake]
    warnings: list[str]


class Change(_Record):
    """One figure of both bundles. There is a `verdict` if the interval of new − old excludes 0."""

    old: float
    new: float
    difference: Rate
    verdict: Literal["better", "worse"] | None


class Side(_Record):
    """One of the two bundles."""

    bundle_id: str
    name: str
    note: str
    precision: Precision
    target: Target
    id_set: SetFacts
    ood_sets: list[SetFacts]


class Answer(_Record):
    accepted: bool
    predicted: str
    confidence: float
    threshold: float


class Flip(_Record):
    """An image that moved between a right answer, a rejection and a wrong answer."""

    kind: FlipKind
    set: str
    path: str | None
    label: str | None
    old: Answer
    new: Answer


class ReleaseGate(_Record):
    """The result of --max-loss. `failed` gives the possible loss of each figure that exceeds the
    margin, or null if one of the bundles leaves the figure undefined."""

    margin: float
    failed: dict[str, float | None]
    passed: bool


class BundleComparison(_Record):
    """What `compare` finds. A figure that is undefined for either bundle is null."""

    created: str
    old: Side
    new: Side
    unknown_share: float
    figures: dict[str, Change | None]
    ood_accepted: dict[str, Change | None]
    flips: list[Flip]
    gate: ReleaseGate | None
    warnings: list[str]


def points(share: Rate | float | None) -> str:
    """Format a share in percentage points, without the sign."""
    if share is None:
        return UNDEFINED
    return f"{100 * (share.value if isinstance(share, Rate) else share):.1f}"


def percent(share: Rate | float | None) -> str:
    """Format a share with its percent sign."""
    return UNDEFINED if share is None else f"{points(share)}%"


def interval(rate: Rate | None) -> str:
    """Format a rate's 95% interval, in points and in brackets."""
    return f"({points(rate.low)}–{points(rate.high)})" if rate else ""
