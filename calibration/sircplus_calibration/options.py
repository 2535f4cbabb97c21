"""Everything that `calibrate` can be told. The command's options have the same names."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from sircplus.scores import Parameters
from sircplus_calibration.fitting.statistics import neighbours_for
from sircplus_calibration.fitting.sums import BANK_SIZE
from sircplus_calibration.job_options import JobOptions
from sircplus_calibration.sources.input_options import InputOptions

_PAPER = Parameters()


class Options(JobOptions, InputOptions):
    val: Path
    out: Path
    train: Path | None = None
    outliers: Path | None = None
    checkpoint: Path | None = None
    classes: Path | list[str] | None = None

    recall: float | None = None
    coverage: float | None = None
    max_error: float | None = None

    recipe: Literal["tuned", "paper"] = "tuned"
    score: str | None = None
    neighbours: int | None = Field(None, ge=1)
    top_m: int = Field(_PAPER.top_m, ge=1)
    gamma: float = Field(_PAPER.gamma, gt=0)
    temperature: float = Field(_PAPER.temperature, gt=0)
    bank_size: int = Field(BANK_SIZE, ge=1)

    fast_model: object = None
    fast_checkpoint: Path | None = None

    def parameters(self, bank_rows: int, class_count: int) -> Parameters:
        return Parameters(
            neighbours=self.neighbours or neighbours_for(bank_rows, class_count),
            top_m=self.top_m,
            gamma=self.gamma,
            temperature=self.temperature,
        )
