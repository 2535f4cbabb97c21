"""The options that several jobs share, each with its type, limits, help and default."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import platformdirs
from annotated_types import Ge, Gt, Interval, MaxLen, Predicate

from sircplus_calibration.declaring import DATA, AnyPath, AnyPaths, Help

DEFAULT_RECALL = 0.95
DEFAULT_ALPHA = 0.5

Precision = Literal["auto", "fp32", "fp16", "int8"]
Share = Annotated[float, Interval(ge=0, le=1)]
Count = Annotated[int, Ge(1)]
Positive = Annotated[float, Gt(0)]
Side = Annotated[int, Interval(ge=1, le=16384)]
Size = Side | tuple[Side, Side]
Levels = float | Sequence[float]
Out = Annotated[AnyPath, Help("The bundle to write. An earlier one there is replaced.", "BUNDLE")]
Independent = Annotated[
    bool, Help("Each image shows a separate thing, however alike. Exact copies count once.")
]

_BY_CLASS = "By predicted class"
_target = partial(Help, panel="Target (one of these, or the costs)")
_cost = partial(Help, panel="Costs (all in one unit)")
_input = partial(Help, panel="Preprocessing (default: the model's own)")
scores_help = partial(Help, panel="Scores")
speed_help = partial(Help, panel="Speed")
_released = partial(Help, panel="For a review folder of sircplus 0.1")


def is_fit(text: str) -> bool:
    """Whether it is `squash` or `pad`, with any size before a centre crop, as in `squash:256`."""
    return re.fullmatch(r"(squash|pad)(:\d+(x\d+)?)?", text) is not None


def data_help(text: str) -> Help:
    return Help(f"{text} May be repeated.", DATA)


def default_cache() -> Path:
    """`SIRCPLUS_CACHE`, or else the user's cache folder."""
    return Path(os.environ.get("SIRCPLUS_CACHE") or platformdirs.user_cache_path("sircplus"))


class _Strict:
    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "allow_inf_nan": False}


@dataclass(frozen=True, kw_only=True)
class RunOptions(_Strict):
    """Where and how the networks run."""

    device: Annotated[
        str, speed_help("auto takes a GPU if one works. Or cpu, cuda, cuda:N.", "DEVICE")
    ] = "auto"
    precision: Annotated[
        Precision, speed_help("auto takes the bundle's fastest variant that passes its probes.")
    ] = "auto"
    ray_address: Annotated[
        str | None,
        speed_help("Spread the images over this Ray cluster; `local` starts one here.", "ADDRESS"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ExtractionOptions(RunOptions):
    """For the jobs that keep features. `cache=None` keeps none on disk."""

    cache: Annotated[
        AnyPath | None,
        speed_help("Where features are kept for a rerun. Default: the user's cache.", "FOLDER"),
    ] = field(default_factory=default_cache)
    images: Annotated[
        AnyPaths, Help("Where the images of a label file are. May be repeated.", "FOLDER")
    ] = field(default_factory=list)
    max_unreadable: Annotated[
        Share, Help("Stop if more than this share of a set is unreadable.")
    ] = 0.05
    progress: bool = False


@dataclass(frozen=True, kw_only=True)
class NamingOptions(_Strict):
    """Free text that a bundle carries. One that is made from another keeps that one's."""

    name: Annotated[
        Annotated[str, MaxLen(100)] | None, Help("A name for the bundle, such as v3.", "TEXT")
    ] = None
    note: Annotated[
        Annotated[str, MaxLen(2000)] | None, Help("What it is for, or what changed.", "TEXT")
    ] = None

    @property
    def naming(self) -> dict[str, str]:
        """The manifest's fields that were given."""
        given = {"name": self.name, "note": self.note}
        return {key: text for key, text in given.items() if text is not None}


@dataclass(frozen=True, kw_only=True)
class CostOptions(_Strict):
    """What mistakes and reviews cost. In Python, costs by class may be a dict."""

    cost_wrong: Annotated[Positive | None, _cost("What a wrong answer costs.", "W")] = None
    cost_review: Annotated[Positive | None, _cost("What a rejection costs.", "R")] = None
    cost_saying: Annotated[
        list[str] | dict[str, float] | None,
        _cost("Instead of W, for saying this class wrongly. May be repeated.", "CLASS=COST"),
    ] = None
    cost_missing: Annotated[
        list[str] | dict[str, float] | None,
        _cost("Instead of W, for taking this class for another. May be repeated.", "CLASS=COST"),
    ] = None
    unknown_share: Annotated[
        float | None, _cost("The share of traffic that is of no class.", "S")
    ] = None


@dataclass(frozen=True, kw_only=True)
class TargetOptions(CostOptions):
    """What the thresholds are to achieve: costs, or at most one of the three shares."""

    recall: Annotated[
        float | None,
        _target(f"Accept this share of correctly classified images. Default: {DEFAULT_RECALL}."),
    ] = None
    coverage: Annotated[
        float | None, _target("Accept this share of all images. Needs no labels.")
    ] = None
    max_error: Annotated[
        float | None,
        _target("At most this share of accepted images is wrong, with 95% confidence."),
    ] = None
    always_review: Annotated[
        list[str] | str | None,
        Help("Reject every answer that names this class. May be repeated.", "CLASS", _BY_CLASS),
    ] = None
    one_threshold: Annotated[
        bool,
        Help("With costs or --max-error, treat all classes as equally reliable.", panel=_BY_CLASS),
    ] = False


@dataclass(frozen=True, kw_only=True)
class NewTargetOptions(TargetOptions):
    """Changes to the target of an existing bundle."""

    release: Annotated[
        list[str] | str | None,
        Help("Take this class off a bundle's --always-review list.", "CLASS", _BY_CLASS),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(_Strict):
    """Overrides of the scores' `Parameters`: the papers' in `calibrate`, else the bundle's."""

    neighbours: Annotated[
        Count | None, scores_help("k, for knn. Unless given, calibration scales it to the bank.")
    ] = None
    top_m: Annotated[Count | None, scores_help("M, for GEN and top-M energy.")] = None
    gamma: Annotated[Positive | None, scores_help("γ, for GEN.")] = None
    temperature: Annotated[Positive | None, scores_help("Divides the logits in scores.")] = None

    @property
    def score_overrides(self) -> dict[str, float]:
        values = {name: getattr(self, name) for name in ScoreOptions.__annotations__}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class InputOptions(_Strict):
    """Overrides for the model's own preprocessing. Sizes are (height, width).

    `mean` and `std` are for values in 0..1, or for 0..255 if any of them is above 1.
    """

    input_size: Annotated[Size | None, _input("224, or HEIGHTxWIDTH.", "SIZE")] = None
    resize: Annotated[
        Size | Annotated[str, Predicate(is_fit)] | None,
        _input("The shorter side before the centre crop; or squash; or pad.", "HOW"),
    ] = None
    mean: Annotated[Levels | None, _input("For example 0.485,0.456,0.406, or 0.", "VALUES")] = None
    std: Annotated[Levels | None, _input("For example 0.229,0.224,0.225, or 1/255.", "VALUES")] = (
        None
    )
    channels: Annotated[Literal[1, 3] | None, _input("1 or 3.")] = None
    interpolation: Annotated[
        Literal["nearest", "bilinear", "bicubic", "lanczos"] | None, _input("For resizing.")
    ] = None
    bgr: Annotated[bool | None, _input("The model takes blue first.")] = None
    transform_input: Annotated[
        bool | None, _input("As torchvision's googlenet or inception_v3 was built for training.")
    ] = None
    channels_last: Annotated[
        bool | None, _input("A flat row holds pixel after pixel, not colour after colour.")
    ] = None
    ema: Annotated[bool | None, Help("Take the checkpoint's EMA copy of the weights.")] = None
    value_range: Annotated[
        tuple[float, float] | None,
        _input("Black and white in images of over 8 bits.", "LOW HIGH"),
    ] = None

    @property
    def size(self) -> tuple[int, int] | None:
        size = self.input_size
        return (size, size) if isinstance(size, int) else size


@dataclass(frozen=True, kw_only=True)
class ReviewOptions(_Strict):
    """How a review folder is read."""

    labels: Annotated[
        AnyPath | None, Help("A CSV of prediction_id and label, where (none) is no class.", "FILE")
    ] = None
    since: Annotated[
        str | date | None, Help("Leave out earlier answers. UTC, as in 2026-03-31.", "DATE")
    ] = None
    review_accepted: Annotated[
        Share | None, _released("The share of accepted images that was kept.", "SHARE")
    ] = None
    review_rejected: Annotated[
        Share | None, _released("The share of rejected images that was kept.", "SHARE")
    ] = None

    @property
    def reading(self) -> dict[str, Any]:
        """As keywords for `read_review`."""
        return {name: getattr(self, name) for name in ReviewOptions.__annotations__}


@dataclass(frozen=True, kw_only=True)
class ReportOptions(_Strict):
    """Where a job's findings go."""

    json: Annotated[AnyPath | None, Help("Write every figure here.", "FILE")] = None
    html: Annotated[AnyPath | None, Help("Write the report here.", "FILE")] = None

    @property
    def outputs(self) -> list[Path]:
        return [file for file in (self.json, self.html) if file]


@dataclass(frozen=True, kw_only=True)
class JudgingOptions(ReportOptions, ExtractionOptions):
    """The images that a bundle is judged on."""

    id: Annotated[
        AnyPaths, data_help("Labelled images that calibration has not seen: folders, or a CSV.")
    ]
    ood: Annotated[
        AnyPaths,
        data_help("Images of no class; each subfolder is a set. `noise` is built in."),
    ] = field(default_factory=list)
    noise_images: Annotated[Count, Help("Images in the Noise set.")] = 1000
