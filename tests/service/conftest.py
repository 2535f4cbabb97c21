import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from sircplus import SelectiveClassifier

expect.set_options(timeout=30_000)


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


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if not (program := next(found, None)):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a page. It may raise no error, break no policy and ask nothing of another origin."""
    pages, faults = [], []

    def open_page(server, path="/", **context):
        def refuse(route):
            faults.append(route.request.url)
            route.abort()

        pages.append(page := browser.new_page(**context))
        page.route(lambda url: not url.startswith(f"{server.url}/"), refuse)
        page.on("pageerror", faults.append)
        page.on("console", lambda m: re.search("Policy|Trusted", m.text) and faults.append(m.text))
        page.goto(server.url + path)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults
