"""The real rules, run by promtool on given series."""

import subprocess
import tempfile

import yaml

from tests.deploy.programs import ROOT, program

RULES = ROOT / "monitoring/prometheus/rules.yml"
ALERTS = {
    rule["alert"]: rule
    for group in yaml.safe_load(RULES.read_text())["groups"]
    for rule in group["rules"]
    if "alert" in rule
}


def series_name(metric, **labels):
    pairs = ({"job": "sircplus", "instance": "a"} | labels).items()
    return metric + "{" + ", ".join(f'{key}="{value}"' for key, value in pairs) + "}"


def difference(series, alerts, *, step, ever=True):
    """Promtool's complaint unless exactly these alerts have fired (or still fire), else "".

    `series` maps names to their values, which are `step` seconds apart.
    """
    firing = 'ALERTS{alertstate="firing"}'
    if ever:
        firing = f"max_over_time({firing}[1d])"
    samples = [{"labels": f'{{alertname="{a}"}}', "value": 1} for a in alerts]
    return complaint(series, {f"group by (alertname) ({firing})": samples}, step=step)


def complaint(series, expected, *, step):
    """Promtool's complaint unless each query gives its expected samples at the end, else ""."""
    end = max(map(len, series.values())) - 1
    test = {
        "interval": f"{step}s",
        "input_series": [
            {"series": name, "values": " ".join(map(str, values))}
            for name, values in series.items()
        ],
        "promql_expr_test": [
            {"expr": query, "eval_time": f"{end * step}s", "exp_samples": samples}
            for query, samples in expected.items()
        ],
    }
    with tempfile.NamedTemporaryFile("w", suffix=".yml") as file:
        document = {"rule_files": [str(RULES)], "evaluation_interval": f"{step}s", "tests": [test]}
        yaml.safe_dump(document, file)
        result = subprocess.run(
            [program("promtool"), "test", "rules", file.name], capture_output=True, text=True
        )
    output = result.stdout + result.stderr
    assert "SUCCESS" in output or "got:" in output, output
    return output if result.returncode else ""
