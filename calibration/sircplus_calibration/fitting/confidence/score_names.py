"""The names under which scores and their SIRC combinations are asked for."""

import difflib
from dataclasses import dataclass

from sircplus.errors import UsageError
from sircplus.scores import SCORES

PAPER_PRIMARIES = ("msp", "doctor", "entropy")
PAPER_SECONDARIES = ("knn", "residual", "l1_norm")
NEAREST, DIRECTION = KNOWN_SCORES = ("known_outliers", "known_direction")


@dataclass(frozen=True)
class Combination:
    """A primary score, alone if `secondaries` is None."""

    primary: str
    secondaries: tuple[str, ...] | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return (self.primary, *(self.secondaries or ()))


PAPER_RECIPE = Combination("entropy", PAPER_SECONDARIES)

PAPER_COMBINATIONS = {
    f"sirc_plus_{primary}": Combination(primary, PAPER_SECONDARIES) for primary in PAPER_PRIMARIES
} | {
    f"sirc_{primary}_{secondary}": Combination(primary, (secondary,))
    for primary in PAPER_PRIMARIES
    for secondary in PAPER_SECONDARIES
}


def parse_score(name: str) -> Combination:
    """A score, a paper's combination such as `sirc_msp_knn`, or any `primary+secondary+…`."""
    if name in PAPER_COMBINATIONS:
        return PAPER_COMBINATIONS[name]
    primary, *secondaries = parts = [part.strip() for part in name.split("+")]
    offered = [key for key, score in SCORES.items() if score.offered]
    for part in parts:
        if part == "odin":
            raise UsageError(
                "odin needs gradients, so it cannot be served. See `evaluate --model`."
            )
        if part in KNOWN_SCORES:
            raise UsageError(f"{part} cannot be asked for by name: --outliers adds it.")
        if part not in offered:
            nearest = difflib.get_close_matches(part, [*offered, *PAPER_COMBINATIONS], 1, 0)[0]
            raise UsageError(
                f"There is no score {part!r}; the nearest is {nearest!r}. The scores are: "
                f"{', '.join(offered)}. Join several with +, as in entropy+knn."
            )
    if len(set(parts)) < len(parts):
        raise UsageError(f"{name} names a score twice.")
    if secondaries and SCORES[primary].upper_bound is None:
        bounded = ", ".join(key for key, score in SCORES.items() if score.upper_bound is not None)
        raise UsageError(
            f"SIRC's primary score needs an upper bound, which {primary} lacks. Use: {bounded}."
        )
    return Combination(primary, tuple(secondaries) or None)
