"""Settling what was assumed about a model, and telling the user how it was settled."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus.errors import UsageError
from sircplus_calibration.option_groups import InputOptions
from sircplus_calibration.run_log import RunLog
from sircplus_calibration.sources.input_options import Setup, resolve_setup, settled_by
from sircplus_calibration.sources.source import Declared, ModelSource
from sircplus_calibration.trial.sample import Sample
from sircplus_calibration.trial.search import Search

_FEWEST = 10


@dataclass(frozen=True)
class Verdict:
    """The chosen setup. `spent` has the positions of the images that changed it.

    Those images cannot be held out. `unconfirmed` spells, as options, what neither the user nor the
    model has stated.
    """

    setup: Setup
    spent: Array
    unconfirmed: str


def settle(
    source: ModelSource, given: InputOptions, paths: Sequence[Path], labels: Array, log: RunLog
) -> Verdict:
    """The assumed setup, or an alternative that is clearly better on these validation images."""
    declared, sample = source.declared, Sample(source, paths, labels)
    assumed = setup = resolve_setup(source.name, declared, given)
    unknown = declared.assumed - settled_by(given)
    if setup.preprocessing.channels == 1:
        unknown -= {"channels_last"}
    search = Search(sample, given, labelled=len(sample) >= _FEWEST and UNLABELLED not in labels)
    if unknown and len(sample) >= _FEWEST:
        with log.step("Trying the usual alternatives to what is assumed of the model"):
            declared = search.best(replace(declared, assumed=unknown))
        setup = resolve_setup(source.name, declared, given)
    spent = sample.looked_at if setup != assumed else np.empty(0, int)
    _check_given_levels(source.name, setup, search, declared, log)

    before, after = assumed.as_options(), setup.as_options()
    if changed := [name for name in after if after[name] != before[name]]:
        log.note(
            f"Took {_spelled(setup, changed)} in place of the assumed {_spelled(assumed, changed)}"
            f", which fits {len(spent)} images of --val clearly worse."
        )
    # Red first goes without saying.
    kept = _spelled(setup, unknown - {"bgr", *changed})
    if kept and search.labelled:
        log.note(f"Assumed {kept}: no usual alternative was clearly better on --val.")
    elif kept:
        log.warn(
            f"Assumed {kept}, which cannot be checked without more labelled images. Give what "
            "was used in training."
        )
    if setup.ema is False:
        log.note("The checkpoint also holds EMA weights, which are not used. --ema selects them.")
    return Verdict(setup, spent, _spelled(setup, unknown - {"bgr"}))


def _check_given_levels(
    name: str, setup: Setup, search: Search, declared: Declared, log: RunLog
) -> None:
    """Stop if the model's own mean and std beat those given; the loss is easy to overlook."""
    used = setup.preprocessing
    if not (declared.mean and declared.std) or declared.channels != used.channels:
        return
    own = resolve_setup(name, declared, replace(search.given, mean=None, std=None))
    levels = [(each.mean, each.std) for each in (own.preprocessing, used)]
    if np.allclose(levels[0], levels[1], atol=0.005):
        return
    theirs, yours = (_spelled(each, ["levels"]) for each in (own, setup))
    if declared.levels_are_layers:
        raise UsageError(
            f"The checkpoint normalizes its input itself, as {theirs} would. Omit --mean and --std."
        )
    if not search.labelled:
        log.warn(
            f"{name} comes with {theirs}. Unless your training used the values that you gave "
            "instead, omit both options."
        )
    elif search.clearly_better(setup, {own: declared}):
        raise UsageError(
            f"{name} comes with {theirs}, and does clearly better with them on --val than with "
            f"{yours}. Omit --mean and --std."
        )


def _spelled(setup: Setup, names: Collection[str]) -> str:
    return " ".join(option for name, option in setup.as_options().items() if name in names)
