"""A cascade over HTTP, against each of its two models served alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sircplus import SelectiveClassifier
from sircplus.images.decoding import decode
from tests.support.processes import Server

OPTIONS = {"recipe": "paper", "precision": "fp32"}


def test_each_image_is_answered_by_the_stage_that_should(calibrate_digits, small_onnx, digits):
    bundle = calibrate_digits(fast_model=small_onnx, **OPTIONS)
    point = SelectiveClassifier.load(bundle).point
    paths = [*sorted(digits.glob("test/*/*"))[::3], *sorted(digits.glob("samples/*/*"))]
    main = SelectiveClassifier.load(calibrate_digits(**OPTIONS))
    fast = SelectiveClassifier.load(bundle).stages[0]
    with Server(bundle) as server, ThreadPoolExecutor(8) as clients:  # so that batches are mixed
        answers = [response.json() for response in clients.map(server.predict, paths)]
        counted = [server.metric("sircplus_stage_answers_total", stage=s) for s in "01"]

    for path, answer in zip(paths, answers, strict=True):
        outputs = fast.engine.run(decode(path, main.manifest.preprocessing)[None])
        lead = fast.score(outputs)["confidence"][0] - point.exit_confidence
        if lead >= 0:
            expected = (0, outputs.logits.argmax(), point.threshold + lead)
        else:
            alone = main.predict(path)
            expected = (1, alone.prediction.class_index, alone.confidence)
        found = (answer["stage"], answer["prediction"]["class_index"], answer["confidence"])
        assert found == pytest.approx(expected, abs=1e-3)
        assert answer["threshold"] == point.threshold
        assert (answer["decision"] == "accept") == (expected[2] >= point.threshold)
    kinds = [(answer["stage"], answer["decision"]) for answer in answers]
    assert set(kinds) == {(0, "accept"), (1, "accept"), (1, "reject")}
    assert counted == [sum(stage == each for stage, _ in kinds) for each in (0, 1)]
