"""The schema of `manifest.json`."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from sircplus.backends.base import Precision
from sircplus.chance import Chance
from sircplus.images.preprocessing import Preprocessing
from sircplus.scores.recipe import Recipe

FORMAT_VERSION = 3
MANIFEST_FILE = "manifest.json"
REPORT_FILE = "report.html"
PROBES_FILE = "probes.safetensors"
ROWS_FILE = "rows.safetensors"

FileName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_.-]*$")]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Prices(_Record):
    """What a wrong answer and a review cost. `saying` and `missing` replace `wrong` by class."""

    wrong: float = Field(gt=0)
    review: float = Field(gt=0)
    saying: dict[int, float] = {}
    missing: dict[int, float] = {}

    @property
    def break_even(self) -> float:
        """The chance of being right from which an answer costs less than a review."""
        return 1 - self.review / self.wrong

    @property
    def highest(self) -> float:
        return max([self.wrong, *self.saying.values(), *self.missing.values()])


class Target(_Record):
    """What the thresholds were fitted to achieve.

    Only a cost target has `prices` and an `unknown_share`. Its `value` is their break-even.
    """

    kind: Literal["recall", "coverage", "max_error", "cost"]
    value: float = Field(gt=0, lt=1)
    prices: Prices | None = None
    unknown_share: float | None = Field(None, ge=0, lt=1)
    by_class: bool = False
    always_review: tuple[int, ...] = ()

    @classmethod
    def of_prices(cls, prices: Prices, unknown_share: float = 0) -> Self:
        """The cost target, with thresholds by class."""
        value = prices.break_even
        return cls(
            kind="cost", value=value, prices=prices, unknown_share=unknown_share, by_class=True
        )

    def __str__(self) -> str:
        if prices := self.prices:
            return (
                f"the least cost, where a wrong answer costs {prices.wrong:,.12g} and a review "
                f"{prices.review:,.12g}"
            )
        share = f"{100 * self.value:g}%"
        return {
            "recall": f"accept {share} of correctly classified images",
            "coverage": f"accept {share} of all images",
            "max_error": f"at most {share} of accepted images wrong, with 95% confidence",
        }[self.kind]


class Rate(_Record):
    """A share, or a mean cost, with its 95% interval."""

    value: float
    low: float
    high: float


class Expected(_Record):
    """Rates on the validation images. Those that need labels are null without them.

    `cost` is a cost target's, for an image of its traffic, on rows that did not fit it.
    """

    rejection_rate: Rate
    unfamiliar_rate: Rate
    early_exit_rate: Rate | None = None
    accuracy: Rate | None = None
    recall: Rate | None = None
    accepted_error: Rate | None = None
    cost: Rate | None = None


class SecondOpinion(_Record):
    """The encoder, its view of each picture, and how much its scores count."""

    model: str
    preprocessing: Preprocessing
    weight: float = Field(gt=0)


class OpinionFiles(_Record):
    """The encoder in one precision, and the head that was fitted on its embeddings."""

    graph: FileName
    head: FileName
    features: FileName | None = None


class Variant(_Record):
    """One stage's network in one precision, with everything that was fitted on its outputs."""

    graph: FileName
    statistics: dict[str, FileName]
    scores: FileName
    features: FileName | None = None
    recipe: Recipe
    opinion: OpinionFiles | None = None


class Stage(_Record):
    model: str
    variants: dict[Precision, Variant]


class Usual(_Record):
    """What a rejection is compared with to find its reason: the medians of the validation images
    that reach the threshold, and the penalty that few validation images exceed."""

    primary: float
    disagreement: float
    unfamiliarity: float
    unfamiliarity_limit: float


class OperatingPoint(_Record):
    """One way to serve the bundle: a variant of each stage, and the threshold fitted for them.

    In a cascade the first stage answers where its confidence reaches `exit_confidence`; where
    that is null, it never does. `threshold` is for the predicted classes that are not in
    `class_thresholds`. `chances` has one for each stage; it is null without labels.
    """

    precisions: tuple[Precision, ...]
    threshold: float
    class_thresholds: dict[int, float] = {}
    always_review: tuple[int, ...] = ()
    exit_confidence: float | None = None
    usual: Usual
    chances: tuple[Chance, ...] | None = None
    expected: Expected

    def mean_time(self, stage_times: list[float]) -> float:
        """The time for an average image, given each stage's."""
        early = self.expected.early_exit_rate
        if early is None or self.exit_confidence is None:
            return stage_times[-1]
        return stage_times[0] + (1 - early.value) * stage_times[1]


class Alternative(_Record):
    """What a target would give on the validation images. `cost` is at the bundle's own prices."""

    target: Target
    answered: float
    wrong: float | None
    cost: float | None


class Counts(_Record):
    validation: int
    reserved: int
    training: int
    bank: int
    outliers: int = 0
    unreadable: int = 0


class Provenance(_Record):
    """What may differ between two runs on the same inputs, and so is no part of the id."""

    created: str
    made_from: str | None = None
    libraries: dict[str, str]
    device: str
    half_range_checked: bool = False
    milliseconds_per_image: dict[str, float] = {}
    question: str = ""  # what calibration could not settle, and the user must
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class Manifest(_Record):
    format_version: int = Field(FORMAT_VERSION, ge=1, le=FORMAT_VERSION)
    id: str = ""
    name: str = ""
    note: str = ""
    classes: tuple[str, ...] = Field(min_length=2)
    class_aliases: dict[int, tuple[str, ...]] = {}
    preprocessing: Preprocessing
    target: Target
    stages: tuple[Stage, ...] = Field(min_length=1, max_length=2)
    second_opinion: SecondOpinion | None = None
    operating_points: dict[Precision, OperatingPoint]
    alternatives: tuple[Alternative, ...] = ()
    precisions_tried: int = Field(1, ge=1)
    independent_images: bool = False
    counts: Counts
    files: dict[FileName, str] = {}
    provenance: Provenance

    @model_validator(mode="after")
    def _servable(self) -> Self:
        if "fp32" not in self.operating_points:
            raise ValueError("there is no fp32 operating point")
        for point in self.operating_points.values():
            for stage, precision in zip(self.stages, point.precisions, strict=True):
                if precision not in stage.variants:
                    raise ValueError(f"a stage has no {precision} variant")
            opinion, *others = {variant.opinion for variant in self.variants(point)}
            if others or bool(opinion) != bool(self.second_opinion):
                raise ValueError("the stages do not share one second opinion")
        return self

    @property
    def views(self) -> tuple[Preprocessing, ...]:
        """The model's input, and then the second opinion's if there is one."""
        second = self.second_opinion
        return (self.preprocessing, second.preprocessing) if second else (self.preprocessing,)

    @property
    def fastest_precision(self) -> Precision:
        """Calibration adds a precision only if it is faster, so it is served where it was made."""
        return min(self.operating_points, key=lambda name: name == "fp32")

    def variants(self, point: OperatingPoint) -> list[Variant]:
        return [s.variants[p] for s, p in zip(self.stages, point.precisions, strict=True)]


def content_id(document: dict[str, Any]) -> str:
    """A bundle's id: a hash of everything in its manifest that can change an answer."""
    content = {key: value for key, value in document.items() if key not in ("id", "provenance")}
    content["files"] = {k: v for k, v in document["files"].items() if k != REPORT_FILE}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:8]
