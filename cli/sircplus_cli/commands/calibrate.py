"""`sircplus calibrate`"""

import gc
from typing import Any

import sircplus_calibration
from sircplus_calibration.options import CalibrateOptions
from sircplus_cli.options import given, offers

EXAMPLE = "sircplus calibrate --model timm:resnet18 --checkpoint best.pt --val val --out bundle"


@offers(CalibrateOptions)
def calibrate(**options: Any) -> None:
    """Fit SIRC+ and its threshold for a model, and write the bundle."""
    gc.set_threshold(100_000)  # importing and exporting make millions of objects that all stay
    from sircplus_cli.output.summary import print_summary

    bundle = sircplus_calibration.calibrate(**given(options), progress=True)
    print_summary(bundle, options["out"], written=True, warned=True)
