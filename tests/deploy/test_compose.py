"""The Compose files as Compose reads them. No engine is involved."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from sircplus_service.settings import Settings
from tests.deploy.programs import ROOT, output_of

GPU = ("-f", "docker-compose.gpu.yml")
EVERYTHING = ("--profile", "*")


@pytest.fixture
def services(tmp_path):
    def read(*options, **variables):
        (tmp_path / "env").touch()
        isolated = {"HOME": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/no-engine"}
        files = ("--env-file", tmp_path / "env", "-f", "docker-compose.yml")
        text = output_of(
            "docker-compose", *files, *options, "config", "--format=json", env=isolated | variables
        )
        return json.loads(text)["services"]

    return read


def mounts(service):
    return {volume["target"]: volume for volume in service.get("volumes", [])}


def on_host(service, path):
    """Where a path in the container comes from."""
    target = next(target for target in mounts(service) if Path(path).is_relative_to(target))
    return Path(mounts(service)[target]["source"]) / Path(path).relative_to(target)


@pytest.mark.parametrize("override", [(), GPU])
def test_every_path_and_target_exists(services, override):
    stages = re.findall(r"^FROM .* AS (\S+)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    for service in services(*override, *EVERYTHING).values():
        for volume in mounts(service).values():
            assert volume["type"] == "volume" or Path(volume["source"]).exists(), volume
        for word in service.get("entrypoint") or []:
            assert not word.endswith(".sh") or on_host(service, word).is_file()
        if build := service.get("build"):
            assert Path(build["context"]) == ROOT
            assert build["target"] in stages
        else:
            assert re.fullmatch(r"\w+/\w+:v?\d+\.\d+\.\d+", service["image"])


def test_up_needs_nothing_set(services):
    assert set(services()) == {"demo", "service", "prometheus", "grafana"}
    assert set(services("--profile", "traffic")) == {*services(), "traffic"}


def test_a_users_bundle_mounts_its_parent_and_leaves_out_the_demo(services):
    chosen = services(SIRCPLUS_BUNDLE="models/fruit")
    assert set(chosen) == {"service", "prometheus", "grafana"}
    parent = mounts(chosen["service"])["/bundles"]
    assert (Path(parent["source"]), parent["read_only"]) == (ROOT / "models", True)

    everything = services(*EVERYTHING, SIRCPLUS_BUNDLE="/srv/models/fruit")
    parent = mounts(everything["calibrate"])["/bundles"]
    assert os.path.normpath(parent["source"]) == "/srv/models"
    assert not parent.get("read_only")


@pytest.mark.parametrize(
    ("host_bundle", "arguments"),
    [
        ("", ["serve", "/demo/bundle", "--samples", "/demo/samples"]),
        ("../my models/fruit $(v2)/", ["serve", "/bundles/fruit $(v2)"]),
    ],
)
def test_the_entry_script_finds_the_bundle(tmp_path, host_bundle, arguments):
    echo = tmp_path / "sircplus"
    echo.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    echo.chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.defpath}", "HOST_BUNDLE": host_bundle}
    assert output_of("sh", "deploy/compose/serve.sh", env=variables).splitlines() == arguments


def test_the_demo_is_made_only_once(services, bundle, tmp_path):
    shutil.copytree(bundle, tmp_path / "demo/bundle")
    *shell, script = services()["demo"]["entrypoint"]
    path = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    output_of(*shell, script.replace("/demo", f"{tmp_path}/demo"), env=path)
    assert [entry.name for entry in (tmp_path / "demo").iterdir()] == ["bundle"]


def test_ports_are_on_loopback(services):
    ports = [
        port for each in services(*GPU, *EVERYTHING).values() for port in each.get("ports", [])
    ]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 3


@pytest.mark.parametrize("timeout", [None, "300"])
def test_a_stop_waits_for_requests_in_flight(services, timeout):
    service = services(**{"SIRCPLUS_REQUEST_TIMEOUT": timeout} if timeout else {})["service"]
    minutes, seconds = re.fullmatch(r"(\d+)m(\d+)s", service["stop_grace_period"]).groups()
    limit = float(timeout or Settings.model_fields["request_timeout"].default)
    assert 60 * int(minutes) + int(seconds) > limit + 5


@pytest.mark.parametrize("override", [(), GPU])
def test_a_variable_sets_the_memory_limit(services, override):
    assert int(services(*override, SIRCPLUS_MEMORY="2g")["service"]["mem_limit"]) == 2 << 30


def test_the_dockerfile_suits_the_classic_builder():
    text = (ROOT / "Dockerfile").read_text()
    assert not re.search(r"^(RUN --|(COPY|ADD) .*--(link|chmod|parents)|.*<<)", text, re.MULTILINE)
    stages = re.findall(r"^FROM .*?(\S+)$", text, re.MULTILINE)
    assert stages[stages.index("runtime") + 1] == stages[-1] == "serving"


def test_every_setting_is_passed_on(services):
    fixed = {"bundle", "host", "port", "samples"}
    variables = {f"SIRCPLUS_{name.upper()}": "7" for name in Settings.model_fields.keys() - fixed}
    assert services(**variables)["service"]["environment"] == variables | {"HOST_BUNDLE": ""}


def test_the_three_services_find_each_other(services):
    def read(service, path):
        return yaml.safe_load(on_host(found[service], path).read_text())

    def address(service):
        return f"{service}:{found[service]['ports'][0]['target']}"

    found = services()
    (job,) = read("prometheus", "/etc/prometheus/prometheus.yml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [address("service")]}]
    provisioning = "/etc/grafana/provisioning"
    (source,) = read("grafana", f"{provisioning}/datasources/prometheus.yml")["datasources"]
    assert source["url"] == f"http://{address('prometheus')}"
    (provider,) = read("grafana", f"{provisioning}/dashboards/sircplus.yml")["providers"]
    home = found["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert str(Path(home).parent) == provider["options"]["path"]
    assert read("grafana", home)["panels"]
