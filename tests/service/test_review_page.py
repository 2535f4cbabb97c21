"""The page at /review, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect

from sircplus.review.folder import ReviewReader
from tests.support.processes import Server
from tests.support.reviews import id_at, write_note, write_record

MARKUP = "<img src=x onerror=alert(1)>"
CLASSES = [MARKUP, "Crème brûlée", "crème", *(f"class {number}" for number in range(997))]
TOP = [{"label": name, "class_index": 0, "probability": 0.1} for name in CLASSES[:5]]


@pytest.fixture(scope="module")
def desk(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk")
    with Server(bundle, "--review-folder", folder, "--review-keys", "secret") as server:
        yield server, folder


@pytest.fixture
def review(desk, visit, image):
    """Opens the page on so many new images, and gives it with a function that reads the labels."""
    server, folder = desk

    def start(count, **context):
        for name in ("accepted", "labels"):
            shutil.rmtree(folder / name, ignore_errors=True)
        write_note(folder, CLASSES)
        for number in range(count):
            write_record(folder, key := id_at(count, number), MARKUP, 0.5, top_k=TOP)
            (folder / f"accepted/{key}.png").write_bytes(image)
        page = visit(server, "/review", **context)
        for key in ("wrong", "secret"):
            page.get_by_label("review key").fill(key)
            page.keyboard.press("Enter")
            refused = "That key was refused." if key == "wrong" else ""
            expect(page.locator("#notice")).to_have_text(refused)
        settled(page, 0, count)
        return page, lambda: [i.label.name for i in ReviewReader(folder).read().images if i.label]

    return start


def settled(page, labelled, waiting):
    expect(page.locator("#progress")).to_have_text(f"{labelled} labelled, {waiting} waiting")
    expect(page.locator("body[aria-busy]")).to_have_count(0)


def test_the_keyboard_alone_labels_searches_and_undoes(review):
    page, labels = review(12)
    expect(page.locator("#choices span")).to_have_text(CLASSES[:5])
    strokes = ["1", "n", "/creme\n", "/BRUL cre\n", "/class 99\n", *"2" * 7]
    for done, keys in enumerate(strokes, start=1):
        page.keyboard.type(keys)
        settled(page, done, 12 - done)
    expect(page.locator("#message")).to_have_text("No image is waiting.")
    for done in range(11, 4, -1):
        page.keyboard.press("u")
        settled(page, done, 12 - done)
    assert sorted(labels(), key=str) == [MARKUP, "Crème brûlée", None, "class 99", "crème"]
    assert page.locator("img[src=x]").count() == 0


def test_a_phone_taps_and_skips_and_hears_of_a_label_that_was_not_saved(review, desk):
    page, labels = review(2, viewport={"width": 360, "height": 640}, has_touch=True, is_mobile=True)
    for part in ("#picture", "#none", "#skip"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    (desk[1] / "labels").touch()
    page.locator("#none").tap()
    expect(page.get_by_role("alert")).to_contain_text("cannot use its review folder")
    settled(page, 0, 2)
    (desk[1] / "labels").unlink()
    page.get_by_role("button", name=MARKUP).tap()
    settled(page, 1, 1)
    expect(page.locator("#notice")).to_be_hidden()
    page.locator("#skip").tap()
    expect(page.locator("#message")).to_contain_text("Only skipped images")
    assert labels() == [MARKUP]
    assert page.evaluate("document.documentElement.scrollWidth") == 360
