"""What becomes of 100 images, in the numbers that a report opens with."""

from dataclasses import dataclass

from sircplus_calibration.evaluation.outcomes import Outcomes

_MOST_DECIMALS = 3


@dataclass(frozen=True)
class Headline:
    """Rounded so that the parts add up, and so that a small part does not read as none."""

    answered: float
    rejected: float
    right: float
    wrong: float
    right_before: float
    wrong_before: float
    ood_answered: float
    ood_rejected: float


def headline_figures(outcomes: Outcomes) -> Headline:
    """How many of 100 images are answered, and how many of those rightly."""
    shares = outcomes.shares
    answered, wrong = 100 * float(shares.right + shares.wrong), 100 * float(shares.wrong)
    wrong_before = 100 * float((~outcomes.correct[outcomes.inside]).mean())
    decimals = _decimals(answered, 100 - answered, wrong, wrong_before)
    answered, wrong, wrong_before = (round(n, decimals) for n in (answered, wrong, wrong_before))
    ood = 100 * float(shares.ood)
    ood = round(ood, _decimals(ood, 100 - ood))
    return Headline(
        answered=answered,
        rejected=100 - answered,
        right=answered - wrong,
        wrong=wrong,
        right_before=100 - wrong_before,
        wrong_before=wrong_before,
        ood_answered=ood,
        ood_rejected=100 - ood,
    )


def _decimals(*amounts: float) -> int:
    smallest = min((amount for amount in amounts if amount > 1e-9), default=100)
    if smallest >= 5:
        return 0
    return next((n for n in range(1, _MOST_DECIMALS) if smallest >= 10**-n), _MOST_DECIMALS)
