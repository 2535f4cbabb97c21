"""`sircplus retarget`"""

from typing import Any

import sircplus_calibration
from sircplus_calibration.options import RetargetOptions
from sircplus_cli.options import BundleArgument, offers

EXAMPLE = "sircplus retarget bundle --out strict-bundle --max-error 0.05"


@offers(RetargetOptions)
def retarget(bundle: BundleArgument, **options: Any) -> None:
    """Write a bundle with a new target, from the stored scores. Needs no images."""
    from sircplus_cli.output.summary import print_summary

    print_summary(sircplus_calibration.retarget(bundle, **options), options["out"], written=True)
