"""The report of an evaluation."""

from collections.abc import Sequence
from pathlib import PurePath

from sircplus.arrays import Array
from sircplus.bundle.manifest import Manifest
from sircplus_calibration.evaluation.measuring import Measured
from sircplus_calibration.evaluation.metrics import Costs
from sircplus_calibration.evaluation.results import SERVED, Evaluation
from sircplus_calibration.report.canvas import kinds, styled
from sircplus_calibration.report.page import render, thumbnail
from sircplus_calibration.report.risk_plots import AURR, RISK_AT_95, cost_curves, risk_curves
from sircplus_calibration.report.score_plots import histograms, planes

# The usual baseline, the paper's recipe, and a score made for OOD detection alone.
_PLOTTED = ("msp", "sirc_plus_entropy", "vim")


def evaluation_report(
    manifest: Manifest, evaluation: Evaluation, measured: Measured, pictures: Sequence[Array]
) -> str:
    """`pictures` are the network's input for each of the evaluation's mistakes."""
    outcomes, costs = measured.outcomes, Costs(evaluation.alpha, evaluation.beta)
    recipe, groups = manifest.variants(outcomes.point)[-1].recipe, kinds(outcomes, "OOD")
    scores = evaluation.scores
    curves = {"Served": measured.sweeps[SERVED].curve()} | {
        name: measured.sweeps[name].curve()
        for name in _PLOTTED
        if name in scores and scores[name].aurr and scores[name] != scores[SERVED]
    }
    with styled():
        plots = {
            "histograms": histograms(outcomes, groups),
            "planes": planes(outcomes, groups, recipe),
        }
        if outcomes.correct.any():
            plots["risk"] = risk_curves(outcomes, curves, costs, "Risk (%)")
            if evaluation.ood_sets:
                plots["costs"] = cost_curves(curves, costs, RISK_AT_95 | AURR)
    mistakes = [
        vars(mistake) | {"file": PurePath(mistake.path or "").name, "jpeg": thumbnail(pixels)}
        for mistake, pixels in zip(evaluation.mistakes, pictures, strict=True)
    ]
    return render(
        "evaluation.html",
        manifest,
        outcomes,
        evaluation.classes,
        evaluation=evaluation,
        precision=evaluation.precision,
        reliability=evaluation.reliability,
        plots=plots,
        mistakes=mistakes,
    )
