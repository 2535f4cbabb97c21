"""`sircplus demo`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from sircplus_calibration.option_groups import default_cache
from sircplus_cli.options import option

EXAMPLE = "sircplus demo"


def demo(
    folder: Annotated[
        Path | None, option("Where its images and bundle go. Default: the user's cache.")
    ] = None,
    port: Annotated[int | None, option("Default: 8080, or a free one if that is in use.")] = None,
    serve: Annotated[bool, typer.Option(help="Start the service, or only write the files.")] = True,
) -> None:
    """Train a small CNN on digits, calibrate it, serve it, and teach it to refuse a new class.

    On a terminal it then keeps serving until Ctrl-C.
    """
    from sircplus.errors import needs_extra
    from sircplus_cli.output.summary import print_summary

    with needs_extra("torch", "The demo"):
        from sircplus_calibration.demo.model import prepare
        from sircplus_cli.tour import give_tour
    folder = folder or default_cache() / "demo"
    print_summary(prepare(folder), folder / "bundle", warned=True)
    if serve:
        give_tour(folder, port, keep_serving=sys.stdin.isatty() and sys.stdout.isatty())
