"""`audit`, on folders whose figures can be worked out by hand."""

import json
import shutil

import pytest

from sircplus.errors import UsageError
from sircplus.review.folder import Label
from sircplus_calibration import audit
from sircplus_calibration.data.review_folder import read_review
from tests.support.processes import sircplus
from tests.support.reviews import RELEASED, id_at, write_label, write_note, write_record

MARKUP = "<b>[red]\x1b[2J=1+1"
CLASSES = ["crème, brûlée", "dog", MARKUP]
FIRST, SECOND, THIRD = IDS = [id_at(0, number) for number in range(3)]


@pytest.fixture
def folder(tmp_path):
    write_note(tmp_path / "review", CLASSES)
    for key in IDS:
        write_record(tmp_path / "review", key, "dog", 0.5)
    return tmp_path / "review"


def labels_of(folder, text=None, encoding="utf-8"):
    if text is not None:
        (folder.parent / "labels.csv").write_bytes(text.encode(encoding))
    review = read_review(folder, None if text is None else folder.parent / "labels.csv")
    return [image.label for image in review.images]


def test_figures_by_bundle_class_and_time(tmp_path):
    folder = tmp_path / "review"
    write_note(folder, CLASSES, "one")
    write_note(folder, CLASSES, "two")
    for number in range(100):
        write_record(folder, key := id_at(number / 100, number), "dog", 0.1, chance_right=0.99)
        write_label(folder, key, "dog")
    for number in range(20):
        key = id_at(24 + number / 100, number)
        write_record(folder, key, MARKUP, 0.02, bundle_id="two", chance_right=0.97)
        write_label(folder, key, [None, "dog", MARKUP, MARKUP][number % 4])
    write_record(folder, key := id_at(24, 99), MARKUP, 1, "reject", bundle_id="two")
    write_label(folder, key, "dog", "feedback")
    write_label(folder, id_at(24, 100), "dog", "feedback")

    result = sircplus("audit", folder, "--json", tmp_path / "a.json", "--html", tmp_path / "a.html")
    found = json.loads((tmp_path / "a.json").read_text())
    assert found["accepted_error"]["value"] == pytest.approx(0.25)
    assert found["unknown_share"]["value"] == pytest.approx(0.125)
    assert (found["accepted_answers"], found["expected_error"]) == pytest.approx((2000, 0.02))
    counts = ("waiting", "volunteered", "volunteered_wrong", "labels_without_image")
    assert [found[name] for name in counts] == [1, 1, 1, 1]
    assert [b["promise"]["verdict"] for b in found["bundles"].values()] == ["kept", "broken"]
    assert list(found["classes"]) == [MARKUP, "dog"]
    errors = {name: p["accepted_error"]["value"] for name, p in found["periods"].items()}
    assert errors == pytest.approx({"2026-03-01 00:00": 0, "2026-03-02 00:00": 0.5})
    assert r"<b>[red]\x1b[2J=1+1" in result.stdout
    page = (tmp_path / "a.html").read_text()
    assert "&lt;b&gt;[red]" in page
    assert "<b>" not in page

    assert audit(folder, since="2026-03-02").accepted_error.value == pytest.approx(0.5)
    assert audit(folder, max_error=0.45).bundles["two"].promise.labels_needed > 100


def test_missed_answers_widen_the_interval_until_the_folder_is_cleared(folder):
    for key in IDS:
        write_label(folder, key, CLASSES[0])
    gap = {"bundle_id": "one", "decision": "accept", "until": "20260301T050000", "answers": 18}
    (folder / ".missed-x").write_text(json.dumps([gap]))
    found = audit(folder)
    assert found.accepted_error.low == pytest.approx(found.accepted_error_seen.low / 4)
    assert "missed about 18 answers" in found.warnings[0]
    assert found.periods["2026-03-01 05:00"].unseen == 1
    shutil.rmtree(folder / "accepted")
    write_record(folder, id_at(6, 0), "dog", 0.5)
    assert not audit(folder).warnings


def test_a_reviewer_beats_a_caller_and_a_csv_beats_both(folder):
    for key in IDS:
        write_label(folder, key, "dog", "feedback")
    for key in (SECOND, THIRD):
        write_label(folder, key, None)
    found = labels_of(folder, f"prediction_id,label\n{THIRD},Dog\n{FIRST},\n")
    assert found == [Label("dog", volunteered=True), Label(None), Label("dog")]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('prediction_id,label\n{0},"crème, brûlée"\n{1},(none)\n', "utf-8-sig"),
        ("Label;note;Prediction ID\r\ncrème, brûlée;;{0}\r\n (None) ;x;{1}\r\n;;\r\n", "cp1252"),
        ("prediction_id\tlabel\r{0}\tdog\r{1}\t(none)\r{0}\tcrème, brûlée\r{2}", "utf-16"),
        ("sep=;\nprediction_id;label\nreview\\accepted\\{0}.png;0\n{1}.png;(none)\n", "ascii"),
    ],
)
def test_a_csv_as_spreadsheets_save_it(folder, text, encoding):
    found = labels_of(folder, text.format(*IDS), encoding)
    assert found == [Label(CLASSES[0]), Label(None), None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{0},dog\n", "headings prediction_id and label"),
        ("prediction_id,label\n{0},dgo\n", "'dgo' .* not one of the classes"),
        ("prediction_id,label\n{0},crème, brûlée\n", "line 2 has more cells"),
        ('prediction_id,label\n{0},"dog\n{1},dog\n', "line 2: a cell runs on"),
        ("prediction_id,label\n4be1c07d93a2f658,dog\n", "not a prediction_id"),
    ],
)
def test_a_csv_that_cannot_be_trusted_is_refused(folder, text, message):
    with pytest.raises(UsageError, match=message):
        labels_of(folder, text.format(*IDS))


def test_damaged_and_moved_files(folder):
    (folder / f"accepted/{FIRST}.json").write_text("{")
    (folder / f"accepted/{SECOND}.png").unlink()
    (folder / "accepted/dog").mkdir()
    moved = (folder / f"accepted/{THIRD}.png").rename(folder / f"accepted/dog/{THIRD}.png")
    assert [image.path for image in read_review(folder).images] == [None, moved]
    assert FIRST in audit(folder).warnings[0]
    with pytest.raises(UsageError, match="no stored answers"):
        audit(folder / "accepted")


def test_a_labelling_tools_sidecars_are_not_the_images(folder):
    images = [folder / f"accepted/{key}.png" for key in IDS]
    for key in IDS:
        for suffix in ("txt", "xml", "png.xmp", "png.json"):
            (folder / f"accepted/{key}.{suffix}").write_text("dog")
    images[0].unlink()
    assert [image.path for image in read_review(folder).images] == [None, *images[1:]]


def test_a_released_folder_asks_for_its_shares(tmp_path):
    with pytest.raises(UsageError, match=r"--review-accepted 0\.02 --review-rejected 0\.25"):
        audit(RELEASED)
    shares = {"review_accepted": 0.5, "review_rejected": 1}
    images = read_review(RELEASED, **shares).images
    assert sorted(image.path for image in images) == sorted(RELEASED.glob("*/*.png"))
    names = {i.prediction_id: i.answer().prediction.label for i in images}
    names |= {path.stem: "(none)" for path in RELEASED.glob("rejected/*.png")}
    names[min(RELEASED.glob("accepted/*.png")).stem] = "7"
    rows = "".join(f"{key},{name}\n" for key, name in names.items())
    (tmp_path / "labels.csv").write_text("prediction_id,label\n" + rows)
    found = audit(RELEASED, labels=tmp_path / "labels.csv", **shares)
    assert (found.accepted_error.value, found.unknown_share.value) == pytest.approx((1 / 4, 5 / 13))


def test_true_label_beats_a_column_of_predictions(folder):
    text = f"prediction_id,label,true_label\n{FIRST},dog,dog\n{SECOND},dog,(none)\n{THIRD},dog,\n"
    assert labels_of(folder, text) == [Label("dog"), Label(None), None]
    for heading in ("Ground truth", "ann"):
        with pytest.raises(UsageError, match=f"two columns.*'label' and '{heading}'"):
            labels_of(folder, text.replace("true_label", heading))


def test_minus_one_is_no_class(tmp_path):
    write_note(folder := tmp_path / "review", ["0", "1"])
    write_record(folder, FIRST, "1", 1)
    with pytest.raises(UsageError, match=r"'-1' .* not one of the classes.*\(none\)"):
        labels_of(folder, f"prediction_id,label\n{FIRST},-1\n")


def test_an_answer_with_a_decomposed_name_equals_its_label(tmp_path):
    write_note(folder := tmp_path / "review", [name := "dore\u0301", "bleu"])
    write_record(folder, FIRST, name, 1)
    assert labels_of(folder, f"prediction_id,label\n{FIRST},{name}\n") == [Label("doré")]
    assert read_review(folder).images[0].predicted == "doré"
