import json
import shutil

from tests.support.processes import sircplus


def test_a_failed_gate_exits_with_1_after_writing_everything(bundle, digits, tmp_path):
    # Digits filed as OOD are answered, so the risk is surely above zero.
    ood = tmp_path / "ood"
    names = ["[bold]a[", "a name far too long for any column of a table", "\x1b[31m", "d"]
    for digit, name in enumerate(names):
        shutil.copytree(digits / "test" / str(digit), ood / name)
    files = tmp_path / "figures.json", tmp_path / "report.html"
    result = sircplus(
        *("evaluate", bundle, "--id", digits / "test", "--ood", ood, "--ood", "noise"),
        *("--noise-images", 10, "--fail-above", 0, "--json", files[0], "--html", files[1]),
        "--all-scores",
        check=False,
    )
    assert result.returncode == 1
    lines, document = result.stdout.splitlines(), json.loads(files[0].read_text("utf-8"))
    assert lines[-1].startswith("Failed")
    assert "Failed" in files[1].read_text("utf-8")
    assert max(map(len, lines)) <= 80
    assert "[bold]a[" in result.stdout
    assert "\x1b" not in result.stdout

    first_rows = {line.split()[0]: line.split() for line in reversed(lines) if line.strip()}
    for name, figures in document["scores"].items():
        assert first_rows[name][3] == f"{100 * figures['ood_auroc']['value']:.1f}"
        assert first_rows[name][-1] == f"{100 * figures['augrc']:.1f}"


def test_a_passed_gate_without_ood_data(bundle, digits):
    result = sircplus("evaluate", bundle, "--id", digits / "val", "--fail-above", 0.2)
    assert "α = 1," in result.stdout
    assert "AUROC" not in result.stdout
    assert result.stdout.splitlines()[-1].startswith("Passed")
    assert "were used in calibration" in result.stderr


def test_a_mistake_exits_with_2(bundle, digits, tmp_path):
    result = sircplus("evaluate", bundle, "--id", digits / "test", "--json", tmp_path, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert "is a folder" in result.stderr
