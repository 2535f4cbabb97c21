"""The offline side of sircplus: calibrate a model, evaluate a bundle, move its threshold."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sircplus_calibration.jobs.audit import audit
    from sircplus_calibration.jobs.calibrate import calibrate
    from sircplus_calibration.jobs.compare import compare
    from sircplus_calibration.jobs.evaluate import evaluate
    from sircplus_calibration.jobs.recalibrate import recalibrate
    from sircplus_calibration.jobs.retarget import retarget

__all__ = ["audit", "calibrate", "compare", "evaluate", "recalibrate", "retarget"]


def __getattr__(name: str) -> object:
    """Imported on first use: batch prediction lives here too, and needs no SciPy or plots."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.jobs.{name}"), name)
