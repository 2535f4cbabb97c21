"""Why an image was rejected, in a sentence for someone who does not know the scores."""

import math
from collections.abc import Sequence

from sircplus.prediction import ClassProbability, Reason

# A class is a rival if it has at least this much of the likeliest one's probability.
_RIVAL = 0.2
_MOST_NAMED = 3


def explain(
    reason: Reason,
    top_k: Sequence[ClassProbability],
    chance_right: float | None,
    *,
    less_familiar_than: float,
    disputed: bool,
) -> str:
    """Say why an image was rejected.

    `less_familiar_than` is the share of known images that look more familiar than this one.
    `disputed` means that the second opinion does not back the model's class.
    """
    best = top_k[0]
    if reason == "always_review":
        return f"Every answer of “{best.label}” goes to a person."
    if reason == "unfamiliar":
        share = math.floor(100 * less_familiar_than)
        known = "any of the" if share == 100 else f"{share}% of the"
        return f"The image is more unusual than {known} known images."
    rivals = [top for top in top_k[:_MOST_NAMED] if top.probability >= _RIVAL * best.probability]
    if len(rivals) > 1:
        *others, last = (f"“{top.label}” ({top.probability:.0%})" for top in rivals)
        also = f" The second opinion does not back “{best.label}” either." if disputed else ""
        return f"The model is torn between {', '.join(others)} and {last}.{also}"
    if disputed:
        return f"The model says “{best.label}”, but the second opinion does not back that."
    leaning = f"The model favours “{best.label}” over “{top_k[1].label}”"
    if chance_right is None:
        return f"{leaning}, but not clearly enough."
    wrong = 1 - chance_right
    often = f"{wrong:.0%}" if wrong >= 0.01 else "under 1%"
    return f"{leaning}, but not clearly enough: {often} of such answers are wrong."
