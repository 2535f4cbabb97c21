"""`sircplus evaluate`"""

from typing import Annotated, Any

import typer

import sircplus_calibration
from sircplus_calibration.options import EvaluateOptions
from sircplus_cli.options import BundleArgument, given, offers

EXAMPLE = "sircplus evaluate bundle --id test --ood strangers --ood noise --html report.html"


@offers(EvaluateOptions)
def evaluate(
    bundle: BundleArgument,
    all_scores: Annotated[
        bool, typer.Option("--all-scores", help="Also print the tables of every score.")
    ] = False,
    **options: Any,
) -> None:
    """Measure what rejection buys on your images, and compare every score.

    The costs and the scores' settings default to the bundle's. They never change its decisions.
    """
    from sircplus_cli.output.summary import print_evaluation

    evaluation = sircplus_calibration.evaluate(bundle, **given(options), progress=True)
    print_evaluation(evaluation, all_scores=all_scores)
    if evaluation.gate and not evaluation.gate.passed:
        raise typer.Exit(1)
