"""The schema of `manifest.json`."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from sircplus.backends.base import Precision
from sircplus.images.preprocessing import Preprocessing
from sircplus.scores.recipe import Recipe

# Format 2 only adds fields. Their defaults are what a bundle of format 1 meant.
FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"
REPORT_FILE = "report.html"
PROBES_FILE = "probes.safetensors"
ROWS_FILE = "rows.safetensors"

FileName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_.-]*$")]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Target(_Record):
    """What the threshold was fitted to achieve."""

    kind: Literal["recall", "coverage", "max_error"]
    value: float = Field(gt=0, lt=1)

    def __str__(self) -> str:
        share = f"{100 * self.value:g}%"
        return {
            "recall": f"accept {share} of correctly classified images",
            "coverage": f"accept {share} of all images",
            "max_error": f"at most {share} of accepted images wrong, with 95% confidence",
        }[self.kind]


class Rate(_Record):
    """A share with its 95% interval."""

    value: float
    low: float
    high: float


class Expected(_Record):
    """Rates on the validation images. Those that need labels are null without them."""

    rejection_rate: Rate
    unfamiliar_rate: Rate
    early_exit_rate: Rate | None = None
    accuracy: Rate | None = None
    recall: Rate | None = None
    accepted_error: Rate | None = None


class Variant(_Record):
    """One stage's network in one precision, with everything that was fitted on its outputs."""

    graph: FileName
    statistics: dict[str, FileName]
    scores: FileName
    recipe: Recipe
    unfamiliar_penalty: float | None = None  # format 1 has this for `OperatingPoint.usual`


class Stage(_Record):
    model: str
    variants: dict[Precision, Variant]


class Usual(_Record):
    """What a rejection is compared with to find its reason: the medians of the validation images
    that reach the threshold, and the penalty that few validation images exceed."""

    certainty: float
    unfamiliarity: float
    unfamiliarity_limit: float


class OperatingPoint(_Record):
    """One way to serve the bundle: a variant of each stage, and the threshold fitted for them.

    In a cascade the first stage answers where its confidence reaches `exit_confidence`; where
    that is null, it never does.
    """

    precisions: tuple[Precision, ...]
    threshold: float
    exit_confidence: float | None = None
    usual: Usual | None = None
    expected: Expected

    def mean_time(self, stage_times: list[float]) -> float:
        """The time for an average image, given each stage's."""
        early = self.expected.early_exit_rate
        if early is None or self.exit_confidence is None:
            return stage_times[-1]
        return stage_times[0] + (1 - early.value) * stage_times[1]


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
    libraries: dict[str, str]
    device: str
    half_range_checked: bool = False
    milliseconds_per_image: dict[str, float] = {}
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class Manifest(_Record):
    format_version: int = Field(FORMAT_VERSION, ge=1, le=FORMAT_VERSION)
    id: str = ""
    classes: tuple[str, ...] = Field(min_length=2)
    class_aliases: dict[int, tuple[str, ...]] = {}
    preprocessing: Preprocessing
    target: Target
    stages: tuple[Stage, ...] = Field(min_length=1, max_length=2)
    operating_points: dict[Precision, OperatingPoint]
    precisions_tried: int = Field(1, ge=1)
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
        return self

    def variants(self, point: OperatingPoint) -> list[Variant]:
        return [s.variants[p] for s, p in zip(self.stages, point.precisions, strict=True)]


def content_id(document: dict[str, Any]) -> str:
    """A bundle's id: a hash of everything in its manifest that can change an answer."""
    content = {key: value for key, value in document.items() if key not in ("id", "provenance")}
    content["files"] = {k: v for k, v in document["files"].items() if k != REPORT_FILE}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:8]
