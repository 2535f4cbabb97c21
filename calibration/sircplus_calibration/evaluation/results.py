"""What `evaluate` finds, and the schema of its JSON. Figures are shares; null means undefined."""

from pydantic import BaseModel, ConfigDict

from sircplus.backends.base import Precision
from sircplus.bundle.manifest import Prices, Rate, Target
from sircplus.scores import Parameters

SERVED = "served"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Separation(_Record):
    """How well a score tells one OOD set from the correctly classified images."""

    auroc: float | None
    fpr_at_95: float | None


class ScoreFigures(_Record):
    """Intervals are from the bootstrap. `ood_auroc` and `ood_fpr_at_95` are means over the sets."""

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
    """What the service would do. Intervals are exact, but the risk's is from the bootstrap, widened
    to what any one of the others allows.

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
    """`scores` starts with the served confidence, and `classes` with those rejected most."""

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
