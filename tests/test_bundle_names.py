"""A bundle's name and note reach every place that shows them, as text."""

import pytest

from sircplus.errors import UsageError
from sircplus_calibration import retarget
from tests.support.processes import Server, sircplus

NAME, NOTE = "<b>v2</b> [red]", "Größe\n\x1b[2J<script>alert(1)</script>"


def test_they_stay_text(calibrate_digits):
    named = calibrate_digits(name=NAME, note=NOTE)
    shown = sircplus("inspect", named).stdout
    assert NAME in shown
    assert r"Größe\n\x1b[2J" in shown
    report = (named / "report.html").read_text()
    assert "&lt;b&gt;v2" in report
    assert "&lt;script&gt;alert(1)" in report
    with Server(named) as server:
        described = server.client.get("/v1/model").json()
    assert (described["name"], described["note"]) == (NAME, NOTE)


def test_retarget_changes_only_what_is_given(bundle, tmp_path):
    out = tmp_path / "bundle"
    first = retarget(bundle, out=out, name="v1", note="first", always_review="3").manifest
    second = retarget(out, out=out, note="").manifest
    assert (second.name, second.note, second.provenance.made_from) == ("v1", "", first.id)
    assert second.operating_points == first.operating_points


@pytest.mark.parametrize("name", ["x" * 101, "not UTF-8: \udcff"])
def test_a_name_that_cannot_be_stored_is_refused(bundle, tmp_path, name):
    with pytest.raises(UsageError, match="name"):
        retarget(bundle, out=tmp_path / "bundle", name=name)
