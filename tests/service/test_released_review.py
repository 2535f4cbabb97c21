"""A labelled review folder as a release wrote it, with what that release read. Never remake it.

A script sent format 1's images to format 2's bundle, and gave the labels. The folder holds
reviewers' labels (one corrected, one undone, one over a caller's, three of no class), a record
whose image was deleted, callers' labels with and without an image and past their limit, and the
answers that it missed while it was full.
"""

import io
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from sircplus.review.folder import ReviewReader
from sircplus_calibration import audit
from tests.support.processes import Server, wait_until

RELEASED = Path(__file__).parents[1] / "core/released"
CONTENTS = json.loads((RELEASED / "review-labelled/contents.json").read_text())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED / "review-labelled/folder", tmp_path / "review")


def assert_holds(found, expected):
    """Figures may be added, but none may go or change."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_holds(found[name], value)
    else:
        assert found == pytest.approx(expected)


def test_every_record_label_and_count_is_read(folder):
    review = ReviewReader(folder).read()
    assert {
        image.prediction_id: {
            "file": image.path and image.path.relative_to(folder).as_posix(),
            "bundle_id": image.bundle_id,
            "decision": image.decision,
            "predicted": image.predicted,
            "chance_right": image.chance_right,
            "kept_probability": image.probability,
            "label": image.label and image.label._asdict(),
        }
        for image in review.images
    } == CONTENTS["images"]
    notes = {key: note.model_dump(mode="json") for key, note in review.bundles.items()}
    assert notes == CONTENTS["bundles"]
    assert [gap.model_dump() for gap in review.missed] == CONTENTS["missed"]
    assert not review.damaged


def test_the_audit_gives_the_same_figures_and_changes_nothing(folder):
    def files():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    before = files()
    assert_holds(audit(folder).model_dump(), CONTENTS["audit"])
    assert files() == before


def test_a_service_shows_its_error_and_hands_out_what_is_left(folder):
    waiting = {
        key: image["predicted"]
        for key, image in CONTENTS["images"].items()
        if image["label"] is None or image["label"]["volunteered"]
    }
    options = ("--review-folder", folder, "--review-keys", "key")
    with Server(RELEASED / "format-2/bundle", *options) as server:
        client = server.client
        client.headers["X-API-Key"] = "key"
        wait_until(lambda: 'figure="unseen"' in client.get("/metrics").text)
        figures = CONTENTS["audit"]["accepted_error_seen"] | {"unseen": CONTENTS["audit"]["unseen"]}
        for name, value in figures.items():
            assert server.metric("sircplus_accepted_error", figure=name) == pytest.approx(value)

        for key, image in CONTENTS["images"].items():
            picture = client.get(f"/review/images/{key}")
            if image["file"]:
                size = Image.open(RELEASED / "review-labelled/folder" / image["file"]).size
                assert Image.open(io.BytesIO(picture.content)).size == size
            else:
                assert picture.status_code == 404

        tasks = client.get("/review/images").json()["images"]
        assert {task["prediction_id"]: task["likeliest"][0] for task in tasks} == waiting
        for key, predicted in waiting.items():
            client.put(f"/review/labels/{key}", json={"label": predicted}).raise_for_status()
    after = audit(folder)
    assert (after.stored, after.waiting, after.labels_without_image) == (10, 0, 5)
