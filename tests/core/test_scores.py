"""Scores against the authors' programs, pytorch-ood and the formulas written out plainly."""

from decimal import Decimal, localcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_ood import detector
from scipy.special import logsumexp, rel_entr, softmax
from sklearn.decomposition import PCA
from sklearn.metrics.pairwise import cosine_similarity

from sircplus.scores import SCORES
from sircplus.scores.recipe import Recipe, Secondary
from sircplus_calibration.fitting.confidence.recipes import (
    PAPER_RECIPE,
    fit_combination,
    parse_score,
)
from sircplus_calibration.fitting.members.statistics import neighbours_for
from tests.support.scoring import Fitted, logit_batch

# Synthetic features, with the scores that the SIRC and GEN authors' programs give for them.
REFERENCE = dict(np.load(Path(__file__).with_name("reference_scores.npz")))
EXPECTED = [key.removeprefix("expected_") for key in REFERENCE if key.startswith("expected_")]
WEIGHT, BIAS, TRAIN, LABELS, QUERY = (
    REFERENCE[key] for key in ("weight", "bias", "train_features", "train_labels", "query_features")
)
LOGITS = np.float64(QUERY) @ WEIGHT.T + BIAS


@pytest.fixture(scope="module")
def fitted():
    return Fitted(WEIGHT, BIAS, TRAIN, LABELS)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def plain_gen(logits, gamma=0.1, top_m=100):
    top = np.sort(softmax(logits, axis=1))[:, -top_m:]
    return -((top * (1 - top)) ** gamma).sum(axis=1)


def test_the_reference_is_whole():
    assert len(EXPECTED) == 24


@pytest.mark.parametrize("name", EXPECTED)
def test_matches_the_authors_programs(fitted, name):
    validation, query = fitted.batch(REFERENCE["val_features"]), fitted.batch(QUERY)
    recipe = fit_combination(parse_score(name), validation, query.parameters)
    close(recipe.apply(query)["confidence"], REFERENCE[f"expected_{name}"])


def test_react_matches_pytorch_ood(fitted):
    head = torch.nn.Linear(*WEIGHT.shape[::-1]).requires_grad_(False)
    head.load_state_dict({"weight": torch.tensor(WEIGHT), "bias": torch.tensor(BIAS)})
    oracle = detector.ReAct(torch.nn.Identity(), head, threshold=float(np.quantile(TRAIN, 0.99)))
    close(fitted.batch(QUERY)["react"], -oracle(torch.tensor(QUERY)).numpy())


def test_clipped_scores_follow_their_formulas(fitted):
    batch = fitted.batch(QUERY)
    own = np.array([np.minimum(row, np.percentile(row, 99)) for row in np.float64(QUERY)])
    local = own @ WEIGHT.T + BIAS
    shared = np.minimum(np.float64(QUERY), np.percentile(TRAIN, 99)) @ WEIGHT.T + BIAS
    close(batch["react_local"], logsumexp(local, axis=1))
    close(batch["gen_react_local"], plain_gen(local))
    close(batch["gen_react"], plain_gen(shared))


def test_mahalanobis_follows_its_formula(fitted):
    means = {label: np.float64(TRAIN[label == LABELS]).mean(axis=0) for label in set(LABELS)}
    centred = TRAIN - np.array([means[label] for label in LABELS])
    precision = np.linalg.pinv(centred.T @ centred / len(TRAIN))
    distances = [[(z - mean) @ precision @ (z - mean) for mean in means.values()] for z in QUERY]
    close(fitted.batch(QUERY)["mahalanobis"], -np.min(distances, axis=1))


def test_kl_matching_follows_its_formula(fitted):
    train = softmax(np.float64(TRAIN) @ WEIGHT.T + BIAS, axis=1)
    templates = [train[train.argmax(1) == c].mean(axis=0) for c in set(train.argmax(1))]
    divergences = [[rel_entr(p, t).sum() for t in templates] for p in softmax(LOGITS, axis=1)]
    close(fitted.batch(QUERY)["kl_matching"], -np.min(divergences, axis=1))


def test_pnml_follows_its_formula(fitted):
    x, z = unit(np.float64(TRAIN)), unit(np.float64(QUERY))
    h = np.einsum("ij,jk,ik->i", z, np.linalg.pinv(x.T @ x), z)[:, None]
    q = softmax(z @ WEIGHT.T + BIAS, axis=1)
    regret = np.log((q / (q + (1 - q) * q ** (h / (1 + h)))).sum(axis=1)) / np.log(len(BIAS))
    close(fitted.batch(QUERY)["pnml"], -regret)


def test_the_tuned_recipes_scores_follow_their_formulas(fitted):
    batch, offsets = fitted.batch(QUERY), QUERY - np.float64(TRAIN).mean(axis=0)
    close(batch["margin"], (LOGITS.max(1) - LOGITS.mean(1)) / np.linalg.norm(offsets, axis=1))
    rows = (WEIGHT - WEIGHT.mean(axis=0))[LOGITS.argmax(axis=1)]
    close(batch["nci"], (unit(offsets) * unit(rows)).sum(axis=1))


def test_outlier_scores_are_cosines_to_the_examples(fitted):
    batch, examples = fitted.batch(QUERY), fitted.batch(fitted.outliers)
    cosines = cosine_similarity(batch.embedding, examples.embedding)
    close(examples["known_outliers"], -1)
    close(batch["known_outliers"], -cosines.max(axis=1))


def test_the_embedding_is_centred_and_damps_the_strongest_axis(fitted):
    centred = unit(unit(TRAIN) - unit(TRAIN).mean(axis=0))
    embedded = fitted.batch(TRAIN).embedding
    plain = PCA(1).fit(centred)
    assert np.var(embedded @ plain.components_[0]) < np.var(centred @ plain.components_[0])
    assert np.linalg.norm(embedded.mean(axis=0)) < np.linalg.norm(unit(TRAIN).mean(axis=0)) / 4


def test_the_known_direction_separates_nearly_as_well_as_fishers(fitted):
    inside, outside = (fitted.batch(rows)["known_direction"] for rows in (TRAIN, fitted.outliers))
    directions = unit(np.float64(TRAIN))
    gap = unit(fitted.outliers).mean(axis=0) - directions.mean(axis=0)
    # No direction separates the means by more than their Mahalanobis distance.
    best = np.sqrt(gap @ np.linalg.pinv(np.cov(directions.T, bias=True)) @ gap)
    separation = (inside.mean() - outside.mean()) / inside.std()
    assert separation == pytest.approx(best, rel=0.02)
    assert separation > np.linalg.norm(gap) ** 2 / (directions @ gap).std()


def test_m_gamma_and_temperature_are_parameters(fitted):
    batch = fitted.batch(QUERY, top_m=7, gamma=0.5, temperature=2)
    close(batch["gen"], plain_gen(LOGITS / 2, gamma=0.5, top_m=7))
    close(batch["energy_top_m"], logsumexp(np.sort(LOGITS / 2)[:, -7:], axis=1))
    close(batch["msp"], softmax(LOGITS / 2, axis=1).max(axis=1))


@pytest.mark.parametrize("gap", [0, 1, 17, 37, 100, 1000])
def test_log_gaps_match_exact_arithmetic(gap):
    logits = [float(gap), 0.0, -1.0, -3.0]
    with localcontext(prec=600):
        weights = [Decimal(value).exp() for value in logits]
        p = [weight / sum(weights) for weight in weights]
        exact = {
            "msp": 1 - max(p),
            "doctor": 1 - sum(q * q for q in p),
            "entropy": -sum(q * q.ln() for q in p),
            "gen": sum((q * (1 - q)) ** Decimal("0.1") for q in p),
        }
        for name, value in exact.items():
            assert logit_batch([logits]).log_gap(name)[0] == pytest.approx(float(value.ln()))


@pytest.mark.parametrize("primary", ["msp", "doctor", "entropy", "gen"])
def test_confidence_is_finite_and_ordered_at_huge_gaps(primary):
    gaps = np.arange(1, 1001)
    logits = np.stack([gaps, 0 * gaps, 0 * gaps - 1], axis=1)
    norm = Secondary(name="l1_norm", mean=10, deviation=1, a=7, b=1)
    recipe = Recipe(primary=primary, secondaries=(norm,))
    usual, weak = (
        recipe.apply(logit_batch(logits, np.full((1000, 1), size)))["confidence"]
        for size in (10, 2)
    )
    assert np.isfinite(usual).all()
    assert (np.diff(usual) > 0).all()
    close(usual - weak, np.log1p(np.exp(5)) - np.log1p(np.exp(-3)))


def degenerate_model(case):
    random = np.random.default_rng(0)
    classes = 2 if case == "two classes" else 5
    weight, bias = random.normal(size=(classes, 12)), random.normal(size=classes)
    features, labels = random.random((80, 12)), np.arange(80) % classes
    if case == "constant features":
        features[:] = 1
    elif case == "all features zero":
        features[:] = 0
    elif case == "empty class":
        labels[:] = labels % 2
    elif case == "one training row":
        features, labels = features[:1], labels[:1]
    elif case == "no bias":
        bias[:] = 0
    elif case == "singular covariance":
        features[:, 3:] = features[:, :1]
    elif case == "negative logits":
        bias -= 100
    elif case == "rows sum to zero":
        weight -= weight.mean(axis=0)
    return Fitted(weight, bias, features, labels), features


@pytest.mark.parametrize(
    "case",
    [
        *("two classes", "constant features", "all features zero", "empty class", "no bias"),
        *("one training row", "singular covariance", "negative logits", "rows sum to zero"),
    ],
)
def test_degenerate_models_give_finite_scores(case):
    fitted, features = degenerate_model(case)
    query = fitted.batch(np.vstack([np.zeros(12), np.ones(12), 1e4 * np.eye(12), features[:3]]))
    for name in (name for name, score in SCORES.items() if score.offered):
        assert np.isfinite(query[name]).all(), name
    recipe = fit_combination(PAPER_RECIPE, fitted.batch(features), query.parameters)
    assert np.isfinite(recipe.apply(query)["confidence"]).all()


def test_a_constant_secondary_score_is_left_out():
    fitted, features = degenerate_model("constant features")
    batch = fitted.batch(features)
    assert fit_combination(PAPER_RECIPE, batch, batch.parameters).secondaries == ()


def test_a_zero_vector_is_as_far_from_the_bank_as_can_be(fitted):
    assert fitted.batch(np.zeros((1, WEIGHT.shape[1])))["knn"] == -2


def test_a_bank_smaller_than_k_gives_its_farthest_row():
    fitted = Fitted(np.eye(2), np.zeros(2), np.array([[1, 0], [0, 1]]), np.arange(2))
    close(fitted.batch([[3, 4]], neighbours=10)["knn"], -((0.6 - 1) ** 2) - 0.8**2)


def test_vim_penalizes_the_residual_also_when_logits_are_negative():
    fitted, features = degenerate_model("negative logits")
    batch = fitted.batch(features)
    assert (batch["vim"] < batch["energy"]).all()


def test_the_origin_stays_near_when_weight_rows_sum_to_zero():
    fitted, _ = degenerate_model("rows sum to zero")
    origin = fitted.statistics["subspace"]["origin"]
    close(fitted.weight @ origin, fitted.bias.mean() - fitted.bias)
    assert np.linalg.norm(origin) < 10


@pytest.mark.parametrize(
    ("rows", "classes", "k"), [(12_500, 1000, 10), (1650, 1000, 1), (40, 10, 4)]
)
def test_k_scales_to_the_bank(rows, classes, k):
    assert neighbours_for(rows, classes) == k
