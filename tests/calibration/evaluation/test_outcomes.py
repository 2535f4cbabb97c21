import numpy as np
import pytest

from sircplus.bundle.manifest import OperatingPoint
from sircplus.bundle.stored_scores import UNLABELLED
from sircplus_calibration.evaluation.metrics import Costs
from sircplus_calibration.evaluation.outcomes import Outcomes


def exact_bound(images):
    """The upper end of the 95% interval, when none of the images was a mistake."""
    return 1 - 0.025 ** (1 / images)


@pytest.mark.parametrize(
    ("ood", "costs", "high"),
    [
        (0, Costs(alpha=1, beta=0.5), 0.5 * exact_bound(100)),
        (10, Costs(alpha=0.5, beta=0.5), 0.5 * exact_bound(10) / (1 + exact_bound(10))),
        (10, Costs(alpha=0.5, beta=1), exact_bound(100)),
    ],
)
def test_no_mistake_seen_does_not_make_a_risk_of_0_certain(ood, costs, high):
    """100 ID images are answered rightly, and every OOD image is rejected."""
    sets = np.repeat([0, 1], [100, ood])
    columns = {"confidence": 1.0 - 2 * sets, "predicted": np.zeros(len(sets), int)}
    point = OperatingPoint.model_construct(threshold=0.0)
    outcomes = Outcomes(point, [columns], sets, np.where(sets, UNLABELLED, 0))
    risk = outcomes.at_threshold(["other"] if ood else [], costs).risk
    assert (risk.value, risk.low, risk.high) == pytest.approx((0, 0, high))


def test_wrong_answers_are_grouped_by_label_and_by_prediction():
    labels, predicted = np.array([[0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 0]])
    columns = {"confidence": np.array([1, 1, 1, 1, 1, -1.0]), "predicted": predicted}
    outcomes = Outcomes(
        OperatingPoint.model_construct(threshold=0.0), [columns], 0 * labels, labels
    )
    found = {c.name: (c.accepted_error, c.said, c.error_when_said) for c in outcomes.by_class("ab")}
    assert found == {"a": (1 / 4, 3, 0), "b": (0, 2, 1 / 2)}


def test_a_class_that_is_only_ever_said_wrongly_is_listed():
    columns = {"confidence": np.ones(3), "predicted": np.array([0, 1, 1])}
    zeros = np.zeros(3, int)
    outcomes = Outcomes(OperatingPoint.model_construct(threshold=0.0), [columns], zeros, zeros)
    found = {c.name: (c.images, c.said, c.error_when_said) for c in outcomes.by_class("abc")}
    assert found == {"a": (3, 1, 0), "b": (0, 2, 1)}
