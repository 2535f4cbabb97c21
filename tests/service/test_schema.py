"""Schemathesis on the running service: no 500, and every answer as /openapi.json describes it."""

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.service.helpers import as_base64

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]


@pytest.fixture(scope="module")
def api(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
def test_generated_requests(api, mode):
    statuses = set()

    @given(data=st.data())
    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    def check(operation, data):
        case = data.draw(operation.as_strategy(generation_mode=mode))
        if operation.path.endswith("/infer"):
            case.path_parameters["name"] = "sircplus"  # else no body gets past the 404
        statuses.add(case.call_and_validate(checks=CHECKS).status_code)

    for found in api.get_all_operations():
        operation = found.ok()
        # Without a body, nothing in a request to these routes can be invalid.
        if mode.is_positive or operation.method == "post":
            check(operation)
    assert 422 in statuses


def test_real_answers_match_the_schema(api, image):
    text = as_base64(image)
    bodies = {"/v1/predict": {"image": text}, "/v1/predict/batch": {"images": [text, "?"]}}
    for path, body in bodies.items():
        case = api[path]["POST"].Case(body=body, media_type="application/json")
        assert case.call_and_validate(checks=CHECKS).status_code == 200
