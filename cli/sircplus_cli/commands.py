"""The subcommands. Each imports its job only when it runs, so that `--help` stays quick."""

import gc
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option, echo

import sircplus_calibration as jobs
from sircplus_calibration import options
from sircplus_calibration.option_groups import RunOptions, default_cache
from sircplus_cli.options import offers

BundlePath = Annotated[Path, Argument(metavar="BUNDLE", help="A folder written by `calibrate`.")]


def demo(
    folder: Annotated[
        Path | None, Option(help="Where its images and bundle go. Default: the user's cache.")
    ] = None,
    port: Annotated[
        int | None, Option(help="Default: 8080, or a free one if that is in use.")
    ] = None,
    serve: Annotated[bool, Option(help="Start the service, or only write the files.")] = True,
) -> None:
    """Train a small CNN on digits, calibrate it, serve it, and teach it to refuse a new class.

    On a terminal it then keeps serving until Ctrl-C.
    """
    from sircplus.errors import check_local, needs_extra
    from sircplus_cli.output.summary import print_summary

    with needs_extra("torch", "The demo"):
        from sircplus_calibration.demo.model import prepare
        from sircplus_cli.tour import give_tour
    check_local(folder := folder or default_cache() / "demo")
    print_summary(prepare(folder), folder / "bundle", warned=True)
    if serve:
        give_tour(folder, port, keep_serving=sys.stdin.isatty() and sys.stdout.isatty())


@offers(options.CalibrateOptions)
def calibrate(**given: Any) -> None:
    """Fit SIRC+ and its threshold for a model, and write the bundle."""
    gc.set_threshold(100_000)  # importing and exporting make millions of objects that all stay
    from sircplus_cli.output.summary import print_summary

    print_summary(jobs.calibrate(**given, progress=True), given["out"], written=True, warned=True)


def serve(**given: Any) -> None:
    """Serve a bundle over HTTP. Each option is also a variable, such as SIRCPLUS_PORT."""
    from pydantic import ValidationError

    from sircplus.errors import UsageError, describe
    from sircplus_service import server
    from sircplus_service.settings import Settings

    try:
        settings = Settings(**given)
    except ValidationError as error:
        raise UsageError(f"Invalid option or SIRCPLUS_ variable: {describe(error)}.") from None
    server.serve(settings)


@offers(RunOptions)
def predict(
    bundle: BundlePath,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Image files and folders.")],
    output_format: Annotated[
        Literal["table", "jsonl", "csv"], Option("--format", help="One row for each image.")
    ] = "table",
    **given: Any,
) -> None:
    """Classify files and folders. Exits with 1 if any image could not be answered."""
    from sircplus.bundle.reading import Bundle
    from sircplus.errors import SircplusError, UsageError
    from sircplus_calibration.execution.workers import open_workers
    from sircplus_calibration.jobs.predict import predict_files
    from sircplus_cli.output.prediction_rows import WRITERS

    run, out = RunOptions(**given), sys.stdout
    if out is None:
        raise UsageError("Standard output is closed, so every answer would be lost.")
    if output_format == "csv" and isinstance(out, TextIOWrapper):
        out.reconfigure(encoding="utf-8")  # it is data, so no character may be replaced
    opened, write, tally = Bundle.open(bundle), WRITERS[output_format], Counter[str]()
    # Ray prints its own messages, such as a worker's death, which must not land among the rows.
    with redirect_stdout(sys.stderr), open_workers(run.device, run.ray_address) as workers:
        for path, outcome in predict_files(opened, paths, workers, run.precision):
            write(out, str(path), outcome, not tally)
            tally["failed" if isinstance(outcome, SircplusError) else outcome.decision] += 1
    out.flush()  # a full disk is an error, and comes before the tally
    if not tally:
        raise UsageError(f"There are no images in {', '.join(map(str, paths))}.")
    accepted, rejected, failed = (tally[kind] for kind in ("accept", "reject", "failed"))
    echo(f"{accepted:,} accepted, {rejected:,} rejected, {failed:,} failed", err=True)
    if failed:
        raise Exit(1)


@offers(options.EvaluateOptions)
def evaluate(
    bundle: BundlePath,
    all_scores: Annotated[
        bool, Option("--all-scores", help="Also print the tables of every score.")
    ] = False,
    **given: Any,
) -> None:
    """Measure what rejection buys on your images, and compare every score.

    The costs and the scores' settings default to the bundle's. They never change its decisions.
    """
    from sircplus_cli.output.summary import print_evaluation

    evaluation = jobs.evaluate(bundle, **given, progress=True)
    print_evaluation(evaluation, all_scores=all_scores)
    if evaluation.gate and not evaluation.gate.passed:
        raise Exit(1)


def inspect(
    bundle: BundlePath,
    as_json: Annotated[bool, Option("--json", help="Print the manifest.")] = False,
) -> None:
    """Check a bundle's files, and show what it holds and promises."""
    from sircplus.bundle.reading import Bundle
    from sircplus_cli.output.summary import print_summary

    opened = Bundle.open(bundle)
    if as_json:
        echo(opened.manifest.model_dump_json(indent=2))
    else:
        print_summary(opened, bundle)


@offers(options.RetargetOptions)
def retarget(bundle: BundlePath, **given: Any) -> None:
    """Write a bundle with a new target, from the stored scores. Needs no images."""
    from sircplus_cli.output.summary import print_summary

    print_summary(jobs.retarget(bundle, **given), given["out"], written=True)


@offers(options.AuditOptions)
def audit(
    folder: Annotated[
        Path, Argument(metavar="REVIEW_FOLDER", help="What `serve --review-folder` wrote.")
    ],
    **given: Any,
) -> None:
    """Estimate the error in production, from the labelled images of a review folder."""
    from sircplus_cli.output.summary import print_audit

    gc.disable()  # a large folder is many objects and no garbage
    print_audit(jobs.audit(folder, **given))


@offers(options.RecalibrateOptions)
def recalibrate(bundle: BundlePath, **given: Any) -> None:
    """Teach a bundle from reviewed images, new outliers or new validation images.

    It needs no checkpoint and no training images. The target stays, unless one is given.
    """
    from sircplus_cli.output.summary import print_summary

    print_summary(jobs.recalibrate(bundle, **given, progress=True), given["out"], written=True)


@offers(options.CompareOptions)
def compare(
    old: Annotated[Path, Argument(metavar="OLD", help="The bundle that is served now.")],
    new: Annotated[Path, Argument(metavar="NEW", help="The one that may replace it.")],
    **given: Any,
) -> None:
    """Show how two bundles differ on the same images, and which decisions flipped."""
    from sircplus_cli.output.summary import print_comparison

    found = jobs.compare(old, new, **given, progress=True)
    print_comparison(found)
    if found.gate and not found.gate.passed:
        raise Exit(1)


# In the order of `--help`, each with the arguments of its example.
COMMANDS: dict[Callable[..., None], str] = {
    demo: "",
    calibrate: "--model timm:resnet18 --checkpoint best.pt --val val --out bundle",
    serve: "bundle --port 8080",
    predict: "bundle photos/ --format csv > answers.csv",
    evaluate: "bundle --id test --ood ood --ood noise --html report.html",
    inspect: "bundle",
    retarget: "bundle --out strict-bundle --max-error 0.05",
    audit: "review --labels labels.csv --html audit.html",
    recalibrate: "bundle --review review --out new-bundle",
    compare: "bundle new-bundle --id test --ood ood --max-loss 0.03",
}
