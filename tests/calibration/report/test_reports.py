import base64
import io
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from markupsafe import escape
from PIL import Image

from sircplus import SelectiveClassifier
from sircplus.bundle.reading import Bundle
from sircplus_calibration import evaluate, retarget

NAMES = ["<b>x</b>", "$a$", "$\\nope{$", '"><script>alert(1)</script>', "猫", "{{ 7 * 7 }}"]
NAMES += ["a&amp;b", "seven", "eight", "nine"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source = path.read_text(encoding="utf-8")
        self.tags, self.links, self._words = set(), [], []
        self.feed(self.source)
        self.text = " ".join("".join(self._words).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self._words.append(data)

    def embedded(self, media_type):
        prefix = f"data:{media_type};base64,"
        return [
            base64.b64decode(s.removeprefix(prefix)) for s in self.links if s.startswith(prefix)
        ]

    @property
    def plots(self):
        return [
            " ".join(ElementTree.fromstring(svg).itertext())
            for svg in self.embedded("image/svg+xml")
        ]

    def opening(self):
        """Answered, rejected, wrong, and wrong without rejection."""
        pattern = (
            r"answers (\S+) and rejects (\S+)\. .*? answers, (\S+) \w+ wrong.*? and (\S+) would"
        )
        return [float(n.replace("none", "0")) for n in re.search(pattern, self.text).groups()]


def assert_opens_with(page, coverage, accepted_error, error):
    expected = 100 * np.array([coverage, 1 - coverage, coverage * accepted_error, error])
    assert page.opening() == pytest.approx(expected, abs=0.5)
    assert [n == 0 for n in page.opening()] == [n == 0 for n in expected]


@pytest.fixture(scope="module")
def named_bundle(calibrate_digits):
    return calibrate_digits(classes=NAMES, precision="fp32")


def test_the_calibration_report_tells_the_manifests_figures(calibrate_digits, digits, tmp_path):
    bundle = calibrate_digits(outliers=digits / "samples/other")
    retarget(bundle, out=tmp_path / "strict", coverage=0.6)
    for folder in (bundle, tmp_path / "strict"):
        page, manifest = Page(folder / "report.html"), Bundle.open(folder).manifest
        expected = manifest.operating_points[re.search(r"served in (\w+)", page.source)[1]].expected
        coverage = 1 - expected.rejection_rate.value
        assert_opens_with(
            page, coverage, expected.accepted_error.value, 1 - expected.accuracy.value
        )
        assert manifest.id in page.text
        for plot, label in zip(page.plots, ["Coverage", "rejected", "S₂", "α"], strict=True):
            assert label in plot
        assert len(page.links) == len(page.plots)
        assert not any(b"<image" in svg for svg in page.embedded("image/svg+xml"))
        assert str(digits.parent) not in page.source
    assert page.opening()[0] == pytest.approx(60, abs=1)


def test_only_warnings_look_like_warnings(calibrate_digits, digits, tmp_path):
    val = shutil.copytree(digits / "val", tmp_path / "val")
    shutil.copy(min((val / "0").iterdir()), val / "1")
    bundle = calibrate_digits(val=val, outliers=digits / "samples/other", precision="fp32")
    provenance, page = Bundle.open(bundle).manifest.provenance, Page(bundle / "report.html")
    *_, outliers = provenance.notes
    (twice,) = (warning for warning in provenance.warnings if "under two classes" in warning)
    assert f"<p>{escape(outliers)}</p>" in page.source
    assert f'<p class="notice">{escape(twice)}</p>' in page.source


def test_without_labels_it_claims_no_error_rate(calibrate_digits, digits, tmp_path):
    for index, path in enumerate((digits / "val").glob("*/*.png")):
        shutil.copy(path, tmp_path / f"{index}.png")
    bundle = calibrate_digits(val=tmp_path, coverage=0.8, score="energy", precision="fp32")
    page = Page(bundle / "report.html")
    assert "answers 80 and rejects 20" in page.text
    assert "how many answers are wrong is unknown" in page.text
    assert "Predicted class" in page.text
    assert len(page.plots) == 2
    assert "chance_right" not in page.text
    assert SelectiveClassifier.load(bundle).predict(tmp_path / "0.png").chance_right is None
    assert evaluate(bundle, id=digits / "test").at_threshold.error_without_rejection.value < 0.1


def test_the_evaluation_report_is_whole_and_keeps_names_as_text(named_bundle, digits, tmp_path):
    folder = shutil.copytree(digits / "test", tmp_path / "<u>id")
    misfiled = folder / "1" / '"><i>$x$.png'
    min((folder / "0").iterdir()).rename(misfiled)
    ood = shutil.copytree(digits / "samples/other", tmp_path / "<s>$b$")
    report = tmp_path / "report.html"
    found = evaluate(named_bundle, id=folder, ood=[ood, "noise"], noise_images=20, html=report)

    page, point = Page(report), found.at_threshold
    rates = (point.coverage, point.accepted_error, point.error_without_rejection)
    assert_opens_with(page, *(rate.value for rate in rates))
    assert len(page.plots) == 4
    assert all(link.startswith("data:") for link in page.links)
    for text in (misfiled.name, "<u>id", "<s>$b$", *found.scores):
        assert text in page.text
    for each in (page, Page(named_bundle / "report.html")):
        assert all(name in each.text for name in NAMES)
        assert not each.tags & {"b", "u", "s", "script", "link"}

    thumbnails = page.embedded("image/jpeg")
    place = [mistake.path for mistake in found.mistakes].index(str(misfiled))
    shown = np.asarray(Image.open(io.BytesIO(thumbnails[place])), float)
    assert len(thumbnails) == len(found.mistakes)
    assert np.abs(shown - np.asarray(Image.open(misfiled))).mean() < 4
