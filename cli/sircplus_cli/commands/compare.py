"""`sircplus compare`"""

from pathlib import Path
from typing import Annotated, Any

import typer

import sircplus_calibration
from sircplus_calibration.options import CompareOptions
from sircplus_cli.options import given, offers

EXAMPLE = "sircplus compare bundle new-bundle --id test --ood strangers --max-loss 0.03"

_Old = Annotated[Path, typer.Argument(metavar="OLD", help="The bundle that is served now.")]
_New = Annotated[Path, typer.Argument(metavar="NEW", help="The one that may replace it.")]


@offers(CompareOptions)
def compare(old: _Old, new: _New, **options: Any) -> None:
    """Show how two bundles differ on the same images, and which decisions flipped."""
    from sircplus_cli.output.summary import print_comparison

    found = sircplus_calibration.compare(old, new, **given(options), progress=True)
    print_comparison(found)
    if found.gate and not found.gate.passed:
        raise typer.Exit(1)
