"""Every metric for every score."""

from collections.abc import Mapping, Sequence

import numpy as np

from sircplus.arrays import Array
from sircplus_calibration.evaluation.bootstrap import tidy, with_intervals
from sircplus_calibration.evaluation.metrics import Costs, Curve, Sweep
from sircplus_calibration.evaluation.results import SERVED, ScoreFigures, Separation


def score_figures(
    sweeps: Mapping[str, Sweep],
    sets: Array,
    ood_names: Sequence[str],
    costs: Costs,
    threads: int = 1,
) -> dict[str, ScoreFigures]:
    """All scores share the bootstrap's draws, so their differences have intervals too."""

    def measure(counts: Array) -> dict[tuple[str, str], Array]:
        found = {name: _headlines(sweep.curve(counts), costs) for name, sweep in sweeps.items()}
        for figures in found.values():
            figures["risk_at_95_minus_served"] = figures["risk_at_95"] - found[SERVED]["risk_at_95"]
        return {(name, key): values for name in found for key, values in found[name].items()}

    rates = with_intervals(measure, sets, threads)
    results = {}
    for name, sweep in sweeps.items():
        curve = sweep.curve()
        results[name] = ScoreFigures(
            **{figure: rate for (score, figure), rate in rates.items() if score == name},
            aurc=tidy(curve.aurc(costs)),
            augrc=tidy(curve.augrc(costs)),
            ood_sets={
                ood_name: _separation(sweep.curve_against(number))
                for number, ood_name in enumerate(ood_names, start=1)
            },
        )
    return results


def _headlines(curve: Curve, costs: Costs) -> dict[str, Array]:
    return {
        "wrong_auroc": curve.auroc(curve.wrong),
        "wrong_fpr_at_95": curve.fpr_at_95(curve.wrong),
        "ood_auroc": curve.auroc(curve.ood),
        "ood_fpr_at_95": curve.fpr_at_95(curve.ood),
        "risk_at_95": curve.risk_at_95(costs),
        "aurr": curve.aurr(costs),
    }


def _separation(curve: Curve) -> Separation:
    auroc, fpr = (
        None if np.isnan(value) else tidy(value)
        for value in (curve.auroc(curve.ood), curve.fpr_at_95(curve.ood))
    )
    return Separation(auroc=auroc, fpr_at_95=fpr)
