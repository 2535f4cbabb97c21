"""The page at /, in headless Chromium."""

import json
import os
import re
import subprocess

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.service.helpers import encoded
from tests.support.processes import Server

KEY = "schlüssel"
MARKUP = "<b>x</b>"


@pytest.fixture(scope="module")
def demo(bundle, digits):
    with Server(bundle, "--samples", digits / "samples") as server:
        yield server


def upload(name, content):
    return {"name": name, "mimeType": "image/png", "buffer": content}


def place_on_track(mark, edge):
    """As a share of the track: of the mark's middle at `edge` 0.5, of its right end at 1."""
    box, track = mark.bounding_box(), mark.locator("..").bounding_box()
    return (box["x"] + edge * box["width"] - track["x"]) / track["width"]


def run_shown_command(card, folder, **variables):
    card.locator("summary").click()
    command = card.locator(".curl").inner_text()
    environment = os.environ | {"no_proxy": "*"} | variables
    result = subprocess.run(["sh", "-c", command], cwd=folder, env=environment, capture_output=True)
    return json.loads(result.stdout)


def test_a_digit_a_non_digit_and_a_corrupt_file(visit, demo, image, accepted, rejected, answers):
    page = visit(demo)
    files = {"a.png": image, "b.png": rejected.read_bytes(), "c.png": image[:60]}
    page.set_input_files("#files", [upload(*file) for file in files.items()])
    cards = page.locator(".card")
    expect(cards.locator(".verdict")).to_have_text(["✓ Accept", "✕ Reject", "! Error"])
    expect(cards.locator(".headline")).to_have_text(
        [accepted.stem.removeprefix("digit-"), answers[rejected].reason, "no answer"]
    )
    expect(cards.nth(2)).to_contain_text("damaged or incomplete")

    answer, model = demo.predict(image).json(), demo.client.get("/v1/model").json()
    card = cards.first
    expect(card.locator(".classes .name")).to_have_text([top["label"] for top in answer["top_k"]])
    expect(card.locator(".ranks .name")).to_contain_text(["confidence", *answer["scores"]])
    stated = re.search(r"([\d.]+)%", card.locator(".chance").inner_text())[1]
    assert float(stated) == pytest.approx(100 * answer["chance_right"], abs=0.11)
    expect(cards.nth(1).locator(".reason")).to_have_text(answers[rejected].explanation)
    shares = [answer["percentile"], *(answer["percentiles"][name] for name in answer["scores"])]
    shown = [place_on_track(dot, 0.5) for dot in card.locator(".dot").all()]
    assert shown == pytest.approx(shares, abs=0.01)
    threshold = place_on_track(card.locator(".refused"), 1)
    assert threshold == pytest.approx(model["threshold_percentile"], abs=0.01)


def test_drop_and_paste(visit, demo, image):
    page = visit(demo)
    page.evaluate(
        """(bytes) => {
            const data = new DataTransfer();
            for (const name of "ab") data.items.add(new File([new Uint8Array(bytes)], name));
            const send = (event) => document.body.dispatchEvent(event);
            send(new DragEvent("drop", { dataTransfer: data, bubbles: true }));
            send(new ClipboardEvent("paste", { clipboardData: data, bubbles: true }));
        }""",
        list(image),
    )
    expect(page.locator(".verdict")).to_have_text(["✓ Accept"] * 4)
    page.get_by_role("button", name="Clear").click()
    expect(page.locator(".card")).to_have_count(0)


def test_the_keyboard_alone_picks_a_file_and_a_sample(visit, demo, accepted, samples):
    page = visit(demo)
    page.on("filechooser", lambda _: None)  # intercepting starts late, so ask for it early
    page.reload()
    expect(page.locator("#samples button")).to_have_count(len(samples))
    with page.expect_file_chooser() as chooser:
        for key in ("Tab", "Tab", "Enter"):
            page.keyboard.press(key)
    chooser.value.set_files(accepted)
    expect(page.locator(".verdict")).to_have_text("✓ Accept")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".card:not([aria-busy]) .file")).to_have_text(
        [samples[0].name, accepted.name]
    )


def test_a_phone_with_a_hostile_file_name(visit, demo, image, tmp_path):
    name = "<img src=x> it's $(touch ran) " + "long" * 40 + ".png"
    page = visit(demo)
    page.set_viewport_size({"width": 320, "height": 640})
    page.set_input_files("#files", upload(name, image))
    expect(page.locator(".verdict")).to_be_in_viewport()
    expect(page.locator(".file")).to_have_text(name)
    (tmp_path / name).write_bytes(image)
    assert run_shown_command(page.locator(".card"), tmp_path)["decision"] == "accept"
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_an_api_key_and_a_class_named_in_markup(
    visit, calibrate_digits, digits, accepted, tmp_path
):
    classes = list("0123456789")
    classes[int(accepted.stem[-1])] = MARKUP
    listing = tmp_path / "val.csv"
    rows = (f"{path},{classes[int(path.parent.name)]}\n" for path in digits.glob("val/*/*"))
    listing.write_text("path,label\n" + "".join(rows))
    named = calibrate_digits(
        train=None, val=listing, classes=classes, score="msp", precision="fp32"
    )

    with Server(named, env={"SIRCPLUS_API_KEYS": KEY}) as server:
        page = visit(server)
        field = page.get_by_label("API key")
        field.fill("wrong")
        field.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That key was refused.")
        page.set_input_files("#files", accepted)
        expect(page.locator(".verdict")).to_have_text("Waiting")
        field.fill(KEY)
        field.press("Enter")

        expect(page.locator(".headline")).to_have_text(MARKUP)
        expect(page.locator(".classes .name").first).to_have_text(MARKUP)
        expect(page.locator("#samples")).to_be_hidden()
        answer = run_shown_command(page.locator(".card"), accepted.parent, API_KEY=KEY)
        assert answer["prediction"]["label"] == MARKUP
        assert page.locator("b").count() == 0
        assert KEY not in page.content()

    page.set_input_files("#files", accepted)
    expect(page.locator(".card").first).to_contain_text("cannot be reached")


def test_previews_of_formats_that_a_browser_cannot_show(visit, demo, accepted):
    page = visit(demo)
    files = [upload(kind, encoded(Image.open(accepted), kind)) for kind in ("TIFF", "HEIF")]
    page.set_input_files("#files", files)
    expect(page.locator(".picture img")).to_have_count(2)
    expect(page.locator(".picture img").last).to_have_js_property("naturalWidth", 32)


def test_a_samples_command_is_copied_and_runs_anywhere(visit, demo, accepted, tmp_path):
    page = visit(demo, permissions=["clipboard-read"])
    page.get_by_title(accepted.name).click()
    assert run_shown_command(page.locator(".card"), tmp_path)["decision"] == "accept"
    page.get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == page.locator(".curl").inner_text()


def test_the_api_docs_need_no_other_host_and_their_example_works(visit, demo):
    page = visit(demo, "/docs")
    page.locator('[data-path="/v1/predict"]').click()
    page.get_by_text("Try it out").click()
    expect(page.locator("input[type=file]")).to_be_visible()
    page.get_by_label("Request content type").select_option("application/json")
    expect(page.locator("textarea")).to_have_value(re.compile('"image"'))
    assert demo.predict(page.locator("textarea").input_value().encode()).status_code == 200


def test_the_policy_is_strict_and_only_samples_are_served(demo, samples):
    policy = demo.client.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    listed = demo.client.get("/samples").json()
    assert [demo.client.get(sample["url"]).content for sample in listed] == [
        path.read_bytes() for path in samples
    ]
    for path in (f"/samples/{len(samples)}", "/samples/..%2Fval", "/page/..%2Fapp.py", "/page/x"):
        assert demo.client.get(path).json()["code"] == "not_found"


def test_on_a_phone_a_report_says_where_it_is_cut(browser, bundle):
    with browser.new_page(viewport={"width": 375, "height": 700}) as page:
        page.goto((bundle / "report.html").as_uri())
        hints = page.locator(".scroll").evaluate_all(
            """(all) => all.filter((each) => each.scrollWidth > each.clientWidth)
                .map((each) => getComputedStyle(each, "::before").display)"""
        )
        assert set(hints) == {"block"}
        assert page.evaluate("document.documentElement.scrollWidth") == 375
