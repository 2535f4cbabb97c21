"""The offline side of sircplus: calibrate a model, evaluate a bundle, move its threshold."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sircplus_calibration.calibration import calibrate
    from sircplus_calibration.evaluation.job import evaluate
    from sircplus_calibration.retargeting import retarget

__all__ = ["calibrate", "evaluate", "retarget"]

_MODULES = {"calibrate": "calibration", "evaluate": "evaluation.job", "retarget": "retargeting"}


def __getattr__(name: str) -> object:
    """Imported on first use: batch prediction lives here too, and needs no SciPy or plots."""
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
