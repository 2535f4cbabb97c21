import numpy as np
import pytest
import torch
from PIL import Image

from sircplus import Prediction, SelectiveClassifier
from sircplus.backends.base import Outputs
from sircplus.errors import ImageError, NonFiniteError


@pytest.fixture(scope="module")
def classifier(calibrate_digits):
    return SelectiveClassifier.load(calibrate_digits(recipe="paper"))


@pytest.fixture(scope="module")
def answers(classifier, digits):
    paths = sorted((digits / "val").glob("*/*"))
    return list(zip(paths, classifier.predict_many(paths), strict=True))


def test_every_way_to_give_an_image_agrees(classifier, digits):
    path = digits / "samples/clean/digit-3.png"
    picture = Image.open(path)
    forms = [
        path,
        str(path),
        path.read_bytes(),
        picture,
        picture.convert("RGB"),
        np.asarray(picture),
    ]
    assert len({classifier.predict(form).model_dump_json() for form in forms}) == 1


def test_the_answer_follows_from_the_model_and_the_manifest(classifier, digit_net, digits):
    path = digits / "samples/hard/3-over-8.png"
    with torch.no_grad():
        image = torch.tensor(np.asarray(Image.open(path)) / 255 - 1).float()
        p = digit_net(image[None, None])[0].double().softmax(0).numpy()
    answer = classifier.predict(path)
    assert [top.class_index for top in answer.top_k] == np.argsort(-p)[:5].tolist()
    assert answer.prediction.probability == pytest.approx(p.max(), abs=1e-5)

    expected = -np.log(-(p * np.log(p)).sum())
    for term in classifier.stages[0].variant.recipe.secondaries:
        a, b = term.mean - 3 * term.deviation, 1 / term.deviation
        expected -= np.log(1 + np.exp(-b * (answer.scores[term.name] - a)))
    assert list(answer.scores) == ["entropy", "knn", "residual", "l1_norm"]
    assert answer.confidence == pytest.approx(expected, abs=1e-4)


def test_serving_reproduces_the_confidences_of_calibration(classifier, answers):
    stored = classifier.stages[0].stored.validation["confidence"]
    served = [answer.confidence for _, answer in answers]
    np.testing.assert_allclose(np.sort(served), np.sort(stored), atol=1e-3)


def test_the_batch_does_not_matter(classifier, answers):
    for path, in_batch in answers[::20]:
        assert classifier.predict(path).confidence == pytest.approx(in_batch.confidence, abs=1e-4)


def test_decision_reason_and_percentile(answers):
    right = np.array(
        [a.confidence for path, a in answers if a.prediction.label == path.parent.name]
    )
    for _, answer in answers:
        assert answer.accepted == (answer.confidence >= answer.threshold) == (answer.reason is None)
        assert answer.percentile == pytest.approx(
            (right < answer.confidence).mean(), abs=2.5 / len(right)
        )
    assert {answer.reason for _, answer in answers} == {None, "uncertain", "unfamiliar"}


def test_a_bad_image_fails_alone(classifier, digits):
    good = digits / "samples/clean/digit-0.png"
    first, broken, missing, last = classifier.predict_many([good, b"junk", "nowhere.png", good])
    assert first == last
    assert (type(first), broken.code, missing.code) == (
        Prediction,
        "unsupported_format",
        "bad_image",
    )
    with pytest.raises(ImageError):
        classifier.predict(b"")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_output_is_an_error_for_that_image_only(
    classifier, digits, monkeypatch, value
):
    engine = classifier.stages[0].engine
    run = engine.run

    def overflow_first(pixels):
        logits, features = run(pixels)
        features[0, 0] = value
        return Outputs(logits, features)

    monkeypatch.setattr(engine, "run", overflow_first)
    outcomes = classifier.predict_batch([digits / "samples/clean/digit-0.png"] * 2)
    assert list(map(type, outcomes)) == [NonFiniteError, Prediction]


@pytest.mark.parametrize(
    ("score", "reason", "groups"),
    [("msp", "uncertain", set()), ("mahalanobis", "unfamiliar", {"gaussians"})],
)
def test_a_single_score_loads_only_what_it_needs(calibrate_digits, digits, score, reason, groups):
    single = SelectiveClassifier.load(calibrate_digits(score=score))
    answer = single.predict(
        digits / "samples" / ("other/stripes.png" if groups else "hard/1-over-7.png")
    )
    assert (answer.reason, answer.scores) == (reason, {score: answer.confidence})
    assert set(single.stages[0].statistics.loaded) == groups
