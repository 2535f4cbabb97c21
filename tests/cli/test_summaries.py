"""What the commands print is a part of their reports."""

import os
import re
import shutil

from bs4 import BeautifulSoup

from tests.support.processes import sircplus


def rows_of(report):
    page = BeautifulSoup(report.read_text("utf-8"), "html.parser")
    return {" ".join(row.get_text(" ").split()) for row in page("tr")}


def test_inspect_prints_the_reports_figures_without_its_libraries(bundle, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "a  <br> &amp; \x1b")
    result = sircplus("inspect", folder, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    figures = {" ".join(line.split()) for line in re.findall(r".*\d% \(\d.*", result.stdout)}
    assert len(figures) >= 5
    assert figures <= rows_of(folder / "report.html")
    assert r"a  <br> &amp; \x1b' --out NEW" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"matplotlib", "scipy", "torch"}


def test_the_report_has_the_ood_sets_that_are_not_printed(bundle, digits, tmp_path):
    names = [f"set-{number:02}" for number in range(13)]
    for name in names:
        shutil.copytree(digits / "samples/other", tmp_path / "ood" / name)
    words = ["--id", digits / "test", "--ood", tmp_path / "ood", "--html", tmp_path / "out.html"]
    shown = sircplus("evaluate", bundle, *words, "--all-scores").stdout
    assert re.findall(r"set-\d+", shown) == names[:12] * 2
    assert "Only 12 OOD sets are listed" in shown
    assert " ".join(["Score", *names]) in rows_of(tmp_path / "out.html")
