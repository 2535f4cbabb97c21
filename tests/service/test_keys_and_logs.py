import re
import subprocess
import sys

import pytest

from tests.service.helpers import as_base64, assert_error
from tests.support.processes import Server, wait_until

KEYS = ("first-secret", "zweiter-schlüssel")


@pytest.fixture(scope="module")
def guarded(bundle):
    variables = {"SIRCPLUS_API_KEYS": ", ".join(KEYS), "SIRCPLUS_LOG_LEVEL": "debug"}
    with Server(bundle, env=variables) as server:
        yield server


def logged(server, request_id):
    return wait_until(lambda: [e for e in server.log if e.get("request_id") == request_id])


@pytest.mark.parametrize("key", KEYS)
def test_each_key_works_in_either_header(guarded, image, key):
    for headers in ({"Authorization": f"Bearer {key}".encode()}, {"X-API-Key": key.encode()}):
        assert guarded.predict(image, headers=headers).status_code == 200


@pytest.mark.parametrize("given", ["", "Bearer", "Bearer first", "Basic first-secret"])
def test_other_keys_are_refused(guarded, image, given):
    response = guarded.predict(image, headers={"Authorization": given})
    assert_error(response, 401, "unauthorized")
    assert response.headers["www-authenticate"] == "Bearer"


def test_only_probes_and_metrics_are_open(guarded):
    paths = guarded.client.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]]
    routes.append(("post", "/v2/models/{name}/versions/1/infer"))
    assert {
        path
        for method, path in routes
        if guarded.client.request(method, re.sub("{.*?}", "sircplus", path)).status_code != 401
    } == {
        "/healthz",
        "/readyz",
        "/metrics",
        "/v2/health/live",
        "/v2/health/ready",
        "/v2/models/{name}/ready",
    }


def test_a_request_is_one_line_without_keys_images_or_file_names(guarded, image):
    headers = {"X-API-Key": KEYS[0], "X-Request-ID": "trace-17"}
    guarded.predict(image, headers={"X-API-Key": "mistyped-secret"})
    guarded.client.post("/v1/predict", json={"image": as_base64(image)}, headers=headers)
    files = [("file", ("private-name.png", image)), ("file", b"private-bytes")]
    response = guarded.client.post(
        "/v1/predict/batch", files=files, headers=headers | {"X-Request-ID": "trace-18"}
    )
    assert [result["request_id"] for result in response.json()["results"]] == ["trace-18"] * 2
    (line,) = logged(guarded, "trace-18")
    expected = {"route": "/v1/predict/batch", "status": 200, "images": 2, "rejected": 0}
    assert expected.items() <= line.items()
    for private in ("secret", "schl", "private-", as_base64(image)[:24], "IHDR"):
        assert private not in guarded.log_text


def test_a_log_that_cannot_be_written_raises_nothing():
    program = (
        "import logging, os; from sircplus_service.observability.logs import configure_logging;"
        "configure_logging('info'); os.close(2); logging.error('lost'); print('on', flush=True)"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).stdout == b"on\n"


@pytest.mark.parametrize(
    "path", ["/v1/predict", "/v1/predict/", "/v1/%70redict?x", "/v1/predict/batch"]
)
def test_no_spelling_of_a_route_gets_past_the_key(guarded, image, path):
    files, options = {"file": image}, {"follow_redirects": True}
    assert_error(guarded.client.post(path, files=files, **options), 401, "unauthorized")
    response = guarded.client.post(path, files=files, headers={"X-API-Key": KEYS[0]}, **options)
    assert '"decision":"accept"' in response.text


def test_a_request_id_that_is_not_plain_is_replaced(guarded, image):
    response = guarded.predict(image, headers={"X-Request-ID": '"}<b>'})
    assert response.headers["x-request-id"].isalnum()
    assert logged(guarded, response.headers["x-request-id"])[0]["code"] == "unauthorized"
