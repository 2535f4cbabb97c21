"""`sircplus predict`"""

import sys
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from sircplus_calibration.option_groups import RunOptions
from sircplus_cli.options import BundleArgument, offers

EXAMPLE = "sircplus predict bundle photos/ --format csv > answers.csv"


@offers(RunOptions)
def predict(
    bundle: BundleArgument,
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Image files and folders.")
    ],
    output_format: Annotated[
        Literal["table", "jsonl", "csv"], typer.Option("--format", help="One row for each image.")
    ] = "table",
    **keywords: Any,
) -> None:
    """Classify files and folders. Exits with 1 if any image could not be answered."""
    from sircplus.bundle.reading import Bundle
    from sircplus.errors import SircplusError, UsageError
    from sircplus_calibration.execution.workers import open_workers
    from sircplus_calibration.jobs.predict import predict_files
    from sircplus_cli.output.prediction_rows import WRITERS

    options, out = RunOptions(**keywords), sys.stdout
    if out is None:
        raise UsageError("Standard output is closed, so every answer would be lost.")
    opened, write, tally = Bundle.open(bundle), WRITERS[output_format], Counter[str]()
    # Ray prints its own messages, such as a worker's death, which must not land among the rows.
    with redirect_stdout(sys.stderr), open_workers(options.device, options.ray_address) as workers:
        for path, outcome in predict_files(opened, paths, workers, options.precision):
            write(out, str(path), outcome, not tally)
            tally["failed" if isinstance(outcome, SircplusError) else outcome.decision] += 1
    out.flush()  # a full disk is an error, and comes before the tally
    if not tally:
        raise UsageError(f"There are no images in {', '.join(map(str, paths))}.")
    typer.echo(
        f"{tally['accept']:,} accepted, {tally['reject']:,} rejected, {tally['failed']:,} failed",
        err=True,
    )
    if tally["failed"]:
        raise typer.Exit(1)
