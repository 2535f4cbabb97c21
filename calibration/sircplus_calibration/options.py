"""The arguments of each job: the groups that it shares, and its own. The commands offer these."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Ge, Interval

from sircplus_calibration.declaring import AnyPath, AnyPaths, Help
from sircplus_calibration.option_groups import (
    DEFAULT_ALPHA,
    CostOptions,
    Count,
    ExtractionOptions,
    Independent,
    InputOptions,
    JudgingOptions,
    NamingOptions,
    NewTargetOptions,
    Out,
    Positive,
    Precision,
    ReportOptions,
    ReviewOptions,
    ScoreOptions,
    Share,
    TargetOptions,
    data_help,
    scores_help,
    speed_help,
)

_OpenShare = Annotated[float, Interval(gt=0, lt=1)]

_risk = partial(Help, panel="Risk")
_odin = partial(Help, panel="ODIN")


@dataclass(frozen=True, kw_only=True)
class CalibrateOptions(ExtractionOptions, ScoreOptions, InputOptions, TargetOptions, NamingOptions):
    """The arguments of `calibrate`."""

    model: Annotated[
        object,
        Help("timm:NAME, torchvision:NAME, hf:NAME, module:callable or an .onnx file.", "SPEC"),
    ] = field(kw_only=False)
    val: Annotated[
        AnyPaths,
        data_help("Images the model never trained on: class folders, or a label file."),
    ]
    out: Out
    train: Annotated[
        AnyPaths | None, data_help("Training images, for the bank and the subspace.")
    ] = None
    checkpoint: Annotated[AnyPath | None, Help("Fine-tuned weights for the model.", "FILE")] = None
    classes: Annotated[
        AnyPath | list[str] | None, Help("Class names in output order, one a line.", "FILE")
    ] = None
    outliers: Annotated[
        AnyPaths | None, data_help("A few dozen examples of what should be refused.")
    ] = None
    independent_images: Independent = False

    second_opinion: Annotated[
        str | Path | None,
        scores_help(
            "A pretrained encoder that checks each answer: auto, timm:NAME, or a local one.", "SPEC"
        ),
    ] = None
    recipe: Annotated[
        Literal["tuned", "paper"],
        scores_help("tuned is our choice of scores for SIRC+; paper is its authors'."),
    ] = "tuned"
    score: Annotated[
        str | None, scores_help("Serve this instead: msp, vim, entropy+knn, …", "NAME")
    ] = None
    bank_size: Annotated[Count, scores_help("Rows in the bank.")] = 12_500

    precision: Annotated[
        Precision, speed_help("auto adds int8 on a CPU, fp16 on a GPU, if quality holds.")
    ] = "auto"
    fast_model: Annotated[
        object,
        speed_help("A small model that answers the easy images first; auto builds one.", "SPEC"),
    ] = None
    fast_checkpoint: Annotated[
        AnyPath | None, speed_help("Its fine-tuned weights; for auto, an encoder on disk.", "FILE")
    ] = None

    @property
    def automatic_fast_model(self) -> bool:
        return self.fast_model == "auto"

    @property
    def tuned(self) -> bool:
        return self.recipe == "tuned" and not self.score


@dataclass(frozen=True, kw_only=True)
class RetargetOptions(NewTargetOptions, NamingOptions):
    """The arguments of `retarget`."""

    bundle: AnyPath = field(kw_only=False)
    out: Out


@dataclass(frozen=True, kw_only=True)
class AuditOptions(ReportOptions, ReviewOptions):
    """The arguments of `audit`."""

    folder: AnyPath = field(kw_only=False)
    max_error: Annotated[
        _OpenShare | None, Help("The promise to check. Default: each bundle's own.", "SHARE")
    ] = None


@dataclass(frozen=True, kw_only=True)
class RecalibrateOptions(ExtractionOptions, ReviewOptions, NewTargetOptions, NamingOptions):
    """The arguments of `recalibrate`."""

    bundle: AnyPath = field(kw_only=False)
    out: Out
    review: Annotated[
        AnyPath | None, Help("The service's review folder, with some images labelled.", "FOLDER")
    ] = None
    val: Annotated[AnyPaths | None, data_help("Validation images, in place of the bundle's.")] = (
        None
    )
    outliers: Annotated[
        AnyPaths | None, data_help("Examples of what should be refused, beside those it knows.")
    ] = None
    independent_images: Independent = False
    precision: Literal["auto"] = "auto"  # every variant is refitted


@dataclass(frozen=True, kw_only=True)
class CompareOptions(JudgingOptions):
    """The arguments of `compare`."""

    old: AnyPath = field(kw_only=False)
    new: AnyPath = field(kw_only=False)
    max_loss: Annotated[
        _OpenShare | None,
        _risk("Exit with 1 unless NEW is shown to be at most this much worse.", "SHARE"),
    ] = None
    unknown_share: Annotated[
        _OpenShare | None,
        _risk(f"The share of traffic like --ood. Default: NEW's, or {1 - DEFAULT_ALPHA}.", "S"),
    ] = None


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(JudgingOptions, ScoreOptions, CostOptions):
    """The arguments of `evaluate`. The scores' settings never change the served confidence."""

    bundle: AnyPath = field(kw_only=False)
    fail_above: Annotated[
        Share | None,
        _risk("Exit with 1 if the risk at the bundle's threshold is above this.", "RISK"),
    ] = None
    alpha: Annotated[
        Annotated[float, Interval(gt=0, le=1)] | None,
        _risk(f"The ID share of traffic. Default: {DEFAULT_ALPHA}; 1 without --ood."),
    ] = None
    beta: Annotated[Share, _risk("The cost of an ID error; an OOD answer costs the rest of 1.")] = (
        0.5
    )

    model: Annotated[object, _odin("The bundle's PyTorch model. Adds ODIN.", "SPEC")] = None
    checkpoint: Annotated[AnyPath | None, _odin("Its fine-tuned weights.", "FILE")] = None
    odin_temperature: Annotated[Positive, _odin("T.")] = 1000
    odin_epsilon: Annotated[float, Ge(0), _odin("ε.")] = 0.0014
