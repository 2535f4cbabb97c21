"""Everything that `evaluate` can be told. The command's options have the same names."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field

from sircplus.scores import Parameters
from sircplus_calibration.job_options import JobOptions


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


class Options(JobOptions):
    model_config = ConfigDict(allow_inf_nan=False)

    id: Path
    ood: Annotated[list[Path], BeforeValidator(_listed)] = Field(default_factory=list)
    noise_images: int = Field(1000, ge=1)
    json_file: Path | None = Field(None, alias="json")
    html_file: Path | None = Field(None, alias="html")

    alpha: float = Field(0.5, gt=0, le=1)
    beta: float = Field(0.5, ge=0, le=1)
    fail_above: float | None = Field(None, ge=0, le=1)

    neighbours: int | None = Field(None, ge=1)
    top_m: int | None = Field(None, ge=1)
    gamma: float | None = Field(None, gt=0)
    temperature: float | None = Field(None, gt=0)

    model: object = None
    checkpoint: Path | None = None
    odin_temperature: float = Field(1000, gt=0)
    odin_epsilon: float = Field(0.0014, ge=0)

    def parameters(self, fitted: Parameters) -> Parameters:
        """The bundle's own, but for those that were given."""
        given = self.model_dump(include=set(Parameters.model_fields), exclude_none=True)
        return fitted.model_copy(update=given)
