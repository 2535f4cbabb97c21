"""`sircplus audit`"""

import gc
from pathlib import Path
from typing import Annotated, Any

import typer

import sircplus_calibration
from sircplus_calibration.options import AuditOptions
from sircplus_cli.options import given, offers

EXAMPLE = "sircplus audit review --labels labels.csv --html audit.html"

_Folder = Annotated[
    Path, typer.Argument(metavar="REVIEW_FOLDER", help="What `serve --review-folder` wrote.")
]


@offers(AuditOptions)
def audit(folder: _Folder, **options: Any) -> None:
    """Estimate the error in production, from the labelled images of a review folder."""
    from sircplus_cli.output.summary import print_audit

    gc.disable()  # a large folder is many objects and no garbage
    print_audit(sircplus_calibration.audit(folder, **given(options)))
