"""`sircplus evaluate`"""

from typing import Any

import typer

import sircplus_calibration
from sircplus_calibration.options import EvaluateOptions
from sircplus_cli.options import BundleArgument, given, offers

EXAMPLE = "sircplus evaluate bundle --id test --ood strangers --ood noise --html report.html"


@offers(EvaluateOptions)
def evaluate(bundle: BundleArgument, **options: Any) -> None:
    """Measure what rejection buys on your images, and compare every score.

    The scores' settings default to the bundle's, and never change the served row.
    """
    from sircplus_cli.output.evaluation_tables import print_evaluation

    evaluation = sircplus_calibration.evaluate(bundle, **given(options), progress=True)
    print_evaluation(evaluation)
    if evaluation.gate and not evaluation.gate.passed:
        raise typer.Exit(1)
