"""Real Prometheus scrapes two real replicas, one of them with two workers."""

import json
import math
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
import yaml

from monitoring.grafana.dashboard import JSON_FILE, render
from tests.deploy.programs import ROOT, program
from tests.monitoring.promtool import complaint, series_name
from tests.support.processes import Server, wait_until
from tests.support.reviews import write_label

BOARD = json.loads(JSON_FILE.read_text())
(WINDOW,) = (v["current"]["value"] for v in BOARD["templating"]["list"] if v["name"] == "window")
QUERIES = {
    f"{panel['title']}: {target['legendFormat']}": target["expr"].replace("$window", WINDOW)
    for panel in BOARD["panels"]
    for target in panel.get("targets", [])
}
REQUESTS = 400
KEY = "key-for-the-test"


@contextmanager
def prometheus(folder, servers):
    """With the shipped configuration and rules, but faster and under the Helm chart's job name."""
    shutil.copytree(ROOT / "monitoring/prometheus", folder)
    config = yaml.safe_load((folder / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    (job,) = config["scrape_configs"]
    job["job_name"] = "kubernetes-pods"
    job["static_configs"] = [{"targets": [f"127.0.0.1:{server.port}" for server in servers]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    command = [
        program("prometheus"),
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        "--web.listen-address=127.0.0.1:0",
    ]
    log = folder / "log"
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as process:
        try:
            wait_until(lambda: "ready to receive" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            address = re.search(r'"Listening on".* address=(\S+)', log.read_text())[1]
            with httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as client:
                yield client
        finally:
            process.terminate()


def values(client, query):
    response = client.get("/query", params={"query": query})
    assert response.is_success, response.text
    return [float(series["value"][1]) for series in response.json()["data"]["result"]]


def firing(client):
    alerts = client.get("/alerts").json()["data"]["alerts"]
    return {alert["labels"]["alertname"] for alert in alerts if alert["state"] == "firing"}


@pytest.fixture(scope="module")
def watched(bundle, digits, tmp_path_factory):
    """Prometheus, after the demo's traffic to both replicas, bad labels and a bad reload."""
    program("prometheus")
    folder = tmp_path_factory.mktemp("monitoring")
    copy = shutil.copytree(bundle, folder / "bundle")
    keys, review = {"SIRCPLUS_API_KEYS": KEY}, folder / "review"
    with (
        Server(copy, "--review-folder", review, "--review-accepted", 0.5, env=keys) as single,
        Server(bundle, "--workers", 2, env=keys) as double,
        prometheus(folder / "prometheus", [single, double]) as client,
    ):
        wait_until(lambda: values(client, "up") == [1, 1])
        (copy / "manifest.json").write_text("damaged")
        for server in (single, double):
            traffic = [
                sys.executable,
                "-m",
                "sircplus_calibration.demo.traffic",
                digits,
                server.url,
            ]
            pace = ["--rate=1000", f"--phase-length={REQUESTS // 4}", f"--requests={REQUESTS}"]
            subprocess.run([*traffic, *pace], check=True, env=keys)
        for path in review.glob("accepted/*.json"):
            write_label(review, path.stem, None)
        wait_until(lambda: "SircplusPromiseBroken" in firing(client))
        attempts = "sum(sircplus_decisions_total) + sum(sircplus_errors_total)"
        wait_until(lambda: values(client, attempts) == [2 * REQUESTS])
        wait_until(lambda: "SircplusReloadFailed" in firing(client))
        yield client


def test_the_json_is_current():
    assert JSON_FILE.read_text() == render(), "run: python -m monitoring.grafana.dashboard"


@pytest.mark.parametrize("name", QUERIES)
def test_every_query_returns_data(watched, name):
    assert any(map(math.isfinite, values(watched, QUERIES[name])))


def test_every_query_returns_data_at_one_scrape_a_minute(watched):
    """The real series again, their counters rising to today's values over ten minutes."""
    found = watched.get("/query", params={"query": '{__name__=~"sircplus_.*|up"}'})
    series = {}
    for each in found.json()["data"]["result"]:
        name, value = each["metric"].pop("__name__"), float(each["value"][1])
        rising = name.endswith(("_total", "_bucket", "_count", "_sum"))
        levels = [value * minute / 10 if rising else value for minute in range(11)]
        # Queries come between scrapes: the last is half a minute old.
        series[series_name(name, **each["metric"])] = [v for at in levels for v in (at, "_")]
    something = [{"labels": "{}", "value": 1}]
    expected = {f"group(({query}) > -Inf)": something for query in QUERIES.values()}
    assert not complaint(series, expected, step=30)


def test_replicas_are_found_without_the_job_name(watched):
    assert values(watched, QUERIES["Replicas: up"]) == [2]
    wait_until(lambda: values(watched, "sircplus:up") == [1, 1])


def test_the_band_is_the_bundles_own(watched, bundle):
    manifest = json.loads((bundle / "manifest.json").read_text())
    for bound in ("low", "high"):
        ends = [
            p["expected"]["rejection_rate"][bound] for p in manifest["operating_points"].values()
        ]
        (shown,) = values(watched, QUERIES[f"Rejection rate: expected, {bound}"])
        assert min(ends) * 0.999 < shown < max(ends) * 1.001


def test_shares_add_up_over_replicas_and_workers(watched):
    mix = values(watched, QUERIES["Mix of predicted classes: {{label}}"])
    assert sum(mix) == pytest.approx(1, abs=0.01)
    assert values(watched, "count(sircplus_bundle_info == 1)") == [2]


def test_the_demo_traffic_raises_the_rejection_alert(watched):
    wait_until(lambda: "SircplusRejectionHigh" in firing(watched))


def test_every_rule_is_healthy_and_finds_its_series(watched):
    groups = watched.get("/rules").json()["data"]["groups"]
    rules = [rule for group in groups for rule in group["rules"]]
    assert [rule["name"] for rule in rules if rule["health"] == "err"] == []
    metrics = {name for rule in rules for name in re.findall(r"sircplus_\w+", rule["query"])}
    assert [name for name in metrics if not values(watched, name)] == []


def test_every_metric_is_documented(watched):
    page = (ROOT / "docs/monitoring.md").read_text()
    names = watched.get("/metadata").json()["data"]
    ours = [name.removeprefix("sircplus_") for name in names if name.startswith("sircplus_")]
    assert ours
    assert [name for name in ours if f"`{name}" not in page] == []
