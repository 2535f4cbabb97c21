"""What every step of one calibration shares."""

from dataclasses import dataclass

from sircplus.bundle.manifest import Target
from sircplus_calibration.execution.extraction import Extraction
from sircplus_calibration.fitting.table import Table
from sircplus_calibration.inputs import Inputs
from sircplus_calibration.options import CalibrateOptions
from sircplus_calibration.run_log import RunLog


@dataclass(frozen=True)
class Context:
    """What the user asked for and gave, the table that it became, and how to run a graph on it."""

    options: CalibrateOptions
    target: Target
    inputs: Inputs
    table: Table
    extraction: Extraction

    @property
    def log(self) -> RunLog:
        return self.extraction.log
