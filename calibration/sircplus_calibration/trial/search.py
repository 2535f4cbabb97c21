"""Settling what was assumed about a model: a search for a clearly better setup, and its verdict."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sircplus.arrays import Array
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus.errors import UsageError
from sircplus_calibration.option_groups import InputOptions
from sircplus_calibration.run_log import RunLog, logger
from sircplus_calibration.sources.input_options import Setup, resolve_setup, settled_by
from sircplus_calibration.sources.source import CUSTOMARY_CROP, Declared, ModelSource
from sircplus_calibration.trial.sample import BLOCK, Sample

_FEWEST = 10

_SIDES = (32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
_CROPS = ((CUSTOMARY_CROP, "crop"), (1.0, "crop"), (1.0, "squash"))
_LEVELS = (((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), ((0.5,), (0.5,)), ((0.0,), (1.0,)))

_MOST_CHANGES = 5
_CLEAR = 2.5  # standard errors of the difference in log loss
_LEAST_GAIN = 0.01  # in log loss
_FINALISTS = 3
# A model is often validated a size above the one it was trained at, which this does not undo.
_CLEARLY_NEARER = 0.6

Candidates = dict[Setup, Declared]


@dataclass(frozen=True)
class Search:
    """A greedy search over setups. `given` applies to every candidate, so it is never changed."""

    sample: Sample
    given: InputOptions
    labelled: bool

    def best(self, assumed: Declared) -> Declared:
        """The best setup found, which is `assumed` unless another is clearly better."""
        current, sized = assumed, False
        for _ in range(_MOST_CHANGES):
            sizes = self._sizes(current, assumed)
            if not sized and (better := self._trained_size(current, sizes)):
                sized = True
            elif self.labelled:
                candidates = sizes | self._resolved(*self._others(current))
                better = self.clearly_better(self._setup(current), candidates)
            else:
                better = None
            if better is None:
                break
            current = better
        return current

    def clearly_better(self, current: Setup, candidates: Candidates) -> Declared | None:
        """The best candidate that beats `current`. Each round doubles the images and drops some."""
        running, count = [setup for setup in candidates if setup != current], BLOCK
        while running:
            share = min(1, count / len(self.sample))
            gains = {setup: self._gain(setup, current, count) for setup in running}
            bar = _CLEAR if share == 1 else _CLEAR * share - 0.5
            running = [
                setup
                for setup, (gain, errors, _) in gains.items()
                if gain >= _LEAST_GAIN and (errors >= bar or self._nearer(setup, current))
            ]
            running = sorted(running, key=gains.__getitem__, reverse=True)[:_FINALISTS]
            if share == 1:
                return next((candidates[setup] for setup in running if gains[setup][2] > 0), None)
            count *= 2
        return None

    def as_good_crops(self, current: Declared) -> list[Setup]:
        """The other crops that give other pixels, and are not clearly worse."""
        used = self._setup(current)

        def is_as_good(other: Setup) -> bool:
            _, errors, right = self._gain(other, used, BLOCK) if self.labelled else (0, 0, 0)
            return (errors > -_CLEAR or right >= 0) and self.sample.differs(other, used)

        return list(filter(is_as_good, self._resolved(*_crops(current))))

    def _gain(self, setup: Setup, current: Setup, count: int) -> tuple[float, float, int]:
        """The mean gain in log loss, the same in standard errors, and the gain in right answers."""
        new, old = (self.sample.results(each, count) for each in (setup, current))
        if new is None or old is None:
            return 0, 0, 0
        gains = old.losses - new.losses
        error = gains.std() / np.sqrt(len(gains)) + 1e-9
        return gains.mean(), gains.mean() / error, int(new.right.sum()) - int(old.right.sum())

    def _trained_size(self, current: Declared, sizes: Candidates) -> Declared | None:
        """The size that the batch norms clearly favour. Accuracy would need far more images."""
        nearest = min(sizes, key=self.sample.mismatch, default=None)
        return sizes[nearest] if nearest and self._nearer(nearest, self._setup(current)) else None

    def _nearer(self, setup: Setup, current: Setup) -> bool:
        """Whether the batch norms clearly saw this setup in training, and not the current one."""
        return (
            self.sample.mismatch(setup) < _CLEARLY_NEARER * self.sample.mismatch(current) < np.inf
        )

    def _sizes(self, current: Declared, assumed: Declared) -> Candidates:
        """The sizes to try: all smaller ones, which are cheap, and larger ones while they help."""
        if "size" not in current.assumed or not (current.size and assumed.size):
            return {}
        smaller = [current.at_size((side, side)) for side in _SIDES if side < max(current.size)]
        first = replace(current, size=assumed.size, crop_fraction=assumed.crop_fraction)
        sizes, last = self._resolved(*smaller, first), self._setup(current)
        larger = [current.at_size((side, side)) for side in _SIDES if side > max(current.size)]
        for setup, candidate in self._resolved(*larger).items():
            sizes[setup] = candidate
            nearer = self.sample.mismatch(setup) < self.sample.mismatch(last)
            if not (nearer or (self.labelled and self._gain(setup, last, BLOCK)[0] > 0)):
                break
            last = setup
        return sizes

    def _others(self, current: Declared) -> Iterator[Declared]:
        used = self._setup(current).preprocessing
        yield from _crops(current)
        if "levels" in current.assumed:
            for mean, std in (*_LEVELS, self.sample.levels(used)):
                yield replace(current, mean=mean, std=std)
        if "bgr" in current.assumed and used.channels == 3:
            yield replace(current, bgr=not current.bgr)
        if "ema" in current.assumed:
            yield replace(current, ema=not current.ema)
        if "transform_input" in current.assumed:
            yield replace(current, transform_input=not current.transform_input)
        if "channels_last" in current.assumed and used.channels == 3:
            yield replace(current, channels_last=not current.channels_last)

    def _resolved(self, *candidates: Declared) -> Candidates:
        resolved: Candidates = {}
        for candidate in candidates:
            with suppress(UsageError):  # it cannot be combined with what was given
                resolved.setdefault(self._setup(candidate), candidate)
        return resolved

    def _setup(self, declared: Declared) -> Setup:
        return resolve_setup("The model", declared, self.given)


def _crops(current: Declared) -> list[Declared]:
    crops = _CROPS if "crop" in current.assumed else ()
    return [replace(current, crop_fraction=part, fit=fit) for part, fit in crops]


@dataclass(frozen=True)
class Verdict:
    """The chosen setup. `spent` has the positions of the images that changed it.

    Those images cannot be held out. `unconfirmed` spells, as options, what the user has not stated.
    `question` asks for the crop, if the images leave that open.
    """

    setup: Setup
    spent: Array
    unconfirmed: str
    question: str


def settle(
    source: ModelSource, given: InputOptions, paths: Sequence[Path], labels: Array, log: RunLog
) -> Verdict:
    """The assumed setup, or an alternative that is clearly better on these validation images."""
    declared, sample = source.declared, Sample(source, paths, labels)
    assumed = setup = resolve_setup(source.name, declared, given)
    declared = replace(declared, certain=declared.certain | settled_by(given))
    unknown = declared.assumed
    if setup.preprocessing.channels == 1:
        unknown -= {"channels_last"}
    search = Search(sample, given, labelled=len(sample) >= _FEWEST and UNLABELLED not in labels)
    if unknown and len(sample) >= _FEWEST:
        with log.step("Trying the usual alternatives to what is assumed of the model"):
            declared = search.best(declared)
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
    if question := _crop_question(setup, search.as_good_crops(declared)):
        logger.warning("%s", question)
    return Verdict(setup, spent, _spelled(setup, unknown - {"bgr"}), question)


def _crop_question(setup: Setup, others: Sequence[Setup]) -> str:
    if not others:
        return ""
    height, width = setup.preprocessing.size
    return (
        f"Did training stretch each image to {height} × {width}, or crop its centre? --val cannot "
        f"tell, and the wrong one can cost points of accuracy. This bundle uses "
        f"{_spelled(setup, ['crop'])}. Calibrate again with that if it is right, or else with "
        f"{' or '.join(_spelled(other, ['crop']) for other in others)}."
    )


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
