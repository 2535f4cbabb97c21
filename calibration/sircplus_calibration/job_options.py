"""The options that `calibrate` and `evaluate` share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sircplus.backends.choice import DeviceChoice
from sircplus.classifier import PrecisionChoice
from sircplus.errors import UsageError, describe
from sircplus_calibration.execution.cache import default_folder
from sircplus_calibration.execution.extraction import MAX_UNREADABLE


class JobOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    precision: PrecisionChoice = "auto"
    device: DeviceChoice = "auto"
    ray_address: str | None = None
    cache: Path | None = Field(default_factory=default_folder)
    max_unreadable: float = Field(MAX_UNREADABLE, ge=0, le=1)
    progress: bool = False

    @classmethod
    def checked(cls, given: Mapping[str, object]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise UsageError(f"Invalid option: {describe(error)}.") from error
