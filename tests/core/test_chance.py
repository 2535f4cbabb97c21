import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from sircplus.bundle.chance_fit import fit_chances
from sircplus.prediction import ClassProbability
from sircplus.reasons import explain
from sircplus.scores.recipe import Recipe, Secondary
from tests.support.population import Population, as_calibration

UNLIKE = Population(offsets=(-2, -1, 0, 0, 1, 2))


def chance_of(chance, columns):
    return chance.of(columns["confidence"], columns["predicted"], columns["penalty"])


@pytest.mark.parametrize("population", [Population(), UNLIKE, Population(noise=0.05)])
@pytest.mark.parametrize("scale", [lambda c: c, lambda c: 1e6 * c - 1e8, expit])
def test_it_finds_the_true_chance_on_any_scale(population, scale):
    random = np.random.default_rng(0)
    stages, rows = population.calibration(random, 3000)
    columns, truth = population.images(random, 3000)
    for each in (stages[0].scores.validation, columns):
        each["confidence"] = scale(each["confidence"])
    (chance,) = fit_chances(stages, rows, None)
    assert np.abs(chance_of(chance, columns) - truth).mean() < 0.02
    assert bool(chance.class_offsets) == (population is UNLIKE)


def test_a_class_with_few_images_is_pooled():
    stages, rows = UNLIKE.calibration(np.random.default_rng(0), 3000)
    stages[0].scores.validation["predicted"][:2] = rows.labels[:2] = 6
    offsets = fit_chances(stages, rows, None)[0].class_offsets
    assert offsets[5] - offsets[0] == pytest.approx(4, abs=0.7)
    assert offsets[1] < offsets[6] < offsets[5]


def test_unknown_images_count_as_wrong_at_their_share():
    random, population = np.random.default_rng(0), Population()
    stages, rows = population.calibration(random, 4000, unknown=random.normal(-2, 2, 500))
    columns, known = population.images(random, 2000)
    # Bayes' rule: N(−2, 2²) over N(0, 2²) is exp(−(c + 1)/2).
    truth = 0.8 * known / (0.8 + 0.2 * np.exp(-(columns["confidence"] + 1) / 2))
    (chance,) = fit_chances(stages, rows, None, unknown_share=0.2)
    assert np.abs(chance_of(chance, columns) - truth).mean() < 0.02


def test_it_is_low_for_an_unfamiliar_image_however_sure_a_faultless_model_is():
    random, term = np.random.default_rng(0), Secondary(name="knn", mean=0, deviation=1, a=-1, b=2)
    recipe = Recipe(primary="msp", secondaries=(term,))
    penalty, labels = term.penalty(random.normal(size=400)), np.arange(400) % 4
    columns = {"confidence": random.normal(20, 8, 400), "predicted": labels, "penalty": penalty}
    (chance,) = fit_chances(*as_calibration(columns, labels, recipe=recipe), None)
    ordinary, strange = chance.of(np.full(2, 20.0), np.zeros(2, int), term.penalty(np.r_[0, -5]))
    assert 0.99 < ordinary < 1
    assert strange < 0.05


@given(
    st.lists(st.tuples(st.sampled_from([-1e9, 0, 1 - 1e-16, 1, 3, 1e9]), st.booleans()), min_size=1)
)
def test_any_scores_give_a_rising_probability(images):
    confidence, wrong = np.array(images, float).T
    columns = {
        "confidence": confidence,
        "predicted": np.zeros(len(wrong), int),
        "penalty": 0 * wrong,
    }
    (chance,) = fit_chances(*as_calibration(columns, wrong.astype(int)), None)
    found = chance.of(np.array([-1e12, -1, 0, 1, 1e12]), np.zeros(5, int), np.zeros(5))
    assert (np.diff([0, *found, 1]) >= 0).all()


@pytest.mark.parametrize(
    ("reason", "probabilities", "disputed", "sentence"),
    [
        ("uncertain", (0.5, 0.45, 0.05), False, "torn between “a” (50%) and “b” (45%)."),
        ("uncertain", (0.4, 0.3, 0.3), False, "“a” (40%), “b” (30%) and “c” (30%)."),
        ("uncertain", (0.97, 0.03), False, "not clearly enough: 8% of such answers are wrong."),
        ("uncertain", (0.97, 0.03), True, "second opinion does not back that."),
        ("uncertain", (0.5, 0.5), True, "(50%). The second opinion does not back “a” either."),
        ("unfamiliar", (0.5, 0.5), True, "more unusual than 99% of the known images."),
        ("always_review", (0.5, 0.5), True, "Every answer of “a” goes to a person."),
    ],
)
def test_the_explanation(reason, probabilities, disputed, sentence):
    top_k = [
        ClassProbability(label="abc"[index], class_index=index, probability=probability)
        for index, probability in enumerate(probabilities)
    ]
    found = explain(reason, top_k, 0.92, less_familiar_than=0.997, disputed=disputed)
    assert found.endswith(sentence)
