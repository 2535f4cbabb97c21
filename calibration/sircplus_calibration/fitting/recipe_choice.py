"""Which recipe a model gets, from the options and its unreserved validation rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sircplus.arrays import Array
from sircplus.scores import Parameters
from sircplus.scores.recipe import Recipe, ScoreTable
from sircplus_calibration.fitting.known_outliers import KNOWN_SCORES, KnownOutliers
from sircplus_calibration.fitting.recipes import fit_combination
from sircplus_calibration.fitting.score_names import PAPER_RECIPE, PAPER_SECONDARIES, parse_score
from sircplus_calibration.fitting.tuning import NEEDED_SCORES, Choice, Tuning
from sircplus_calibration.options import CalibrateOptions
from sircplus_calibration.run_log import RunLog, logger


@dataclass(frozen=True)
class RecipeInputs:
    """One variant's scores. Tuning needs `synthetic` and `kinds`; `--outliers` gives `known`."""

    validation: ScoreTable
    correct: Array
    parameters: Parameters
    synthetic: ScoreTable
    kinds: Array
    known: ScoreTable | None
    known_paths: Sequence[Path]


class RecipeChooser:
    """For one model. Its first variant chooses the scores, so that the later ones agree with it."""

    def __init__(self, options: CalibrateOptions, log: RunLog, *, is_main: bool) -> None:
        self.tuned = options.recipe == "tuned" and not options.score
        self._combination = parse_score(options.score) if options.score else PAPER_RECIPE
        self._log = log
        self._is_main = is_main
        self._choice: Choice | None = None
        self._known_scores: tuple[str, ...] = ()
        self.score_names = [
            *self._combination.names,
            *PAPER_SECONDARIES,
            *(NEEDED_SCORES if self.tuned else ()),
            *(KNOWN_SCORES if options.outliers else ()),
        ]

    def fit(self, evidence: RecipeInputs) -> Recipe:
        validation, correct, parameters = evidence.validation, evidence.correct, evidence.parameters
        if self.tuned:
            tuning = Tuning(validation, correct, evidence.synthetic, evidence.kinds, parameters)
            if self._choice is None:
                self._choice = tuning.choose()
                self._note(self._choice.why)
            recipe = tuning.recipe(self._choice.primary)
        else:
            recipe = fit_combination(self._combination, validation, parameters)
        if evidence.known is None:
            return recipe
        known = KnownOutliers(recipe, validation, correct, evidence.known)
        if not self._known_scores:
            self._known_scores, why = known.choose()
            self._note(why)
            if self._is_main:
                self._point_out(evidence.known_paths, known.look_ordinary(self._known_scores))
        return known.recipe(self._known_scores)

    def _note(self, message: str) -> None:
        self._log.note(message if self._is_main else f"Fast model: {message}")

    def _point_out(self, paths: Sequence[Path], ordinary: Array) -> None:
        for path in sorted(path for path, flagged in zip(paths, ordinary, strict=True) if flagged):
            logger.info("Looks like an ordinary image: %r", str(path))
        if ordinary.any():
            self._log.warn(
                f"{ordinary.sum():,} image(s) in --outliers look like ordinary images of a class. "
                "If they are, remove them: images like them will be rejected more often."
            )
