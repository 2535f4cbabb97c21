"""The manifests as kustomize renders them. No cluster is involved."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from sircplus_service.settings import Settings
from tests.deploy.programs import ROOT, output_of

FOLDER = ROOT / "deploy/kubernetes"


@pytest.fixture(scope="module", params=["base", "gpu"])
def rendered(request):
    return output_of("kustomize", "build", FOLDER / request.param)


@pytest.fixture
def kinds(rendered):
    return {document["kind"]: document for document in yaml.safe_load_all(rendered)}


@pytest.fixture
def pod(kinds):
    return kinds["Deployment"]["spec"]["template"]["spec"]


@pytest.fixture
def settings(kinds, monkeypatch):
    for name, value in kinds["ConfigMap"]["data"].items():
        assert name.removeprefix("SIRCPLUS_").lower() in Settings.model_fields
        monkeypatch.setenv(name, value)
    return Settings()


def is_valid(text, folder):
    (folder / "all.yaml").write_text(text)
    validator = Path(sys.executable).with_name("kubernetes-validate")
    return subprocess.run([validator, "--strict", folder / "all.yaml"]).returncode == 0


def test_the_schema_accepts_them(rendered, tmp_path):
    assert is_valid(rendered, tmp_path)


def test_the_schema_catches_a_misspelt_field(tmp_path):
    text = (FOLDER / "base/service.yaml").read_text()
    assert not is_valid(text.replace("targetPort", "targetPorts"), tmp_path)


def test_everything_points_at_the_pods(kinds, pod, settings):
    labels = kinds["Deployment"]["spec"]["template"]["metadata"]["labels"]
    monitor = yaml.safe_load((FOLDER / "operator/pod-monitor.yaml").read_text())["spec"]
    assert kinds["Service"]["spec"]["selector"] == labels
    assert kinds["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    assert monitor["selector"]["matchLabels"] == labels
    assert labels[monitor["jobLabel"]] == "sircplus"
    target = kinds["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert target["name"] == kinds["Deployment"]["metadata"]["name"]
    (container,) = pod["containers"]
    assert container["ports"] == [{"name": "http", "containerPort": settings.port}]
    assert container["envFrom"][0]["configMapRef"]["name"] == kinds["ConfigMap"]["metadata"]["name"]
    assert str(settings.bundle.parent) in [each["mountPath"] for each in container["volumeMounts"]]
    assert pod["enableServiceLinks"] is False


def test_the_probes_ask_real_routes(pod, server):
    for kind in ("startup", "readiness", "liveness"):
        assert server.client.get(pod["containers"][0][f"{kind}Probe"]["httpGet"]["path"]).is_success


def test_an_update_waits_for_requests_in_flight(pod, settings):
    _, pause = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(pause) + settings.request_timeout + 5


def test_a_pod_gets_a_gpu_exactly_if_its_settings_ask_for_one(pod, settings):
    limits = pod["containers"][0]["resources"]["limits"]
    assert ("nvidia.com/gpu" in limits) == (settings.device == "cuda")


def test_the_operator_gets_the_same_rules():
    resource = yaml.safe_load(output_of("sh", FOLDER / "operator/prometheus-rule.sh"))
    rules = yaml.safe_load((ROOT / "monitoring/prometheus/rules.yml").read_text())
    assert resource["spec"] == rules
