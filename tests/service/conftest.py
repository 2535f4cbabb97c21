import pytest

from sircplus import SelectiveClassifier


@pytest.fixture(scope="session")
def samples(digits):
    return sorted((digits / "samples").rglob("*.png"))


@pytest.fixture(scope="session")
def answers(bundle, samples):
    """What the Python API says of each sample."""
    classifier = SelectiveClassifier.load(bundle)
    return {path: classifier.predict(path) for path in samples}


@pytest.fixture(scope="session")
def accepted(answers):
    """The digit with the highest confidence."""
    path = max(
        (p for p in answers if p.parent.name == "clean"), key=lambda p: answers[p].confidence
    )
    assert answers[path].accepted
    return path


@pytest.fixture(scope="session")
def rejected(answers):
    """The non-digit with the lowest."""
    path = min(
        (p for p in answers if p.parent.name == "other"), key=lambda p: answers[p].confidence
    )
    assert not answers[path].accepted
    return path


@pytest.fixture(scope="session")
def image(accepted):
    return accepted.read_bytes()
