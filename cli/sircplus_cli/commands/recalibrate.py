"""`sircplus recalibrate`"""

from typing import Any

import sircplus_calibration
from sircplus_calibration.options import RecalibrateOptions
from sircplus_cli.options import BundleArgument, given, offers

EXAMPLE = "sircplus recalibrate bundle --review review --out new-bundle"


@offers(RecalibrateOptions)
def recalibrate(bundle: BundleArgument, **options: Any) -> None:
    """Teach a bundle from reviewed images, new outliers or new validation images.

    It needs no checkpoint and no training images. The target stays, unless one is given.
    """
    from sircplus_cli.output.summary import print_summary

    made = sircplus_calibration.recalibrate(bundle, **given(options), progress=True)
    print_summary(made, options["out"], written=True)
