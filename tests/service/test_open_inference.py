"""The Open Inference Protocol, through Triton's own client."""

import base64

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.service.helpers import assert_error

INFER = "/v2/models/sircplus/infer"


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def tensor(contents, binary=True, column=False):
    array = np.array(contents if binary else list(map(base64.b64encode, contents)), dtype=object)
    array = array[:, None] if column else array
    given = triton.InferInput("image", list(array.shape), "BYTES")
    return given.set_data_from_numpy(array, binary_data=binary)


def texts(array):
    return [item.decode() if isinstance(item, bytes) else item for item in array]


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("sircplus", "1")
    assert not client.is_model_ready("another")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    inputs = client.get_model_metadata("sircplus")["inputs"]
    assert inputs == [{"name": "image", "datatype": "BYTES", "shape": [-1]}]


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False, None])
def test_it_agrees_with_v1(client, server, samples, binary_in, binary_out):
    names = [output["name"] for output in client.get_model_metadata("sircplus")["outputs"]]
    outputs = None
    if binary_out is not None:
        outputs = [triton.InferRequestedOutput(name, binary_data=binary_out) for name in names]
    images = tensor([path.read_bytes() for path in samples], binary_in, column=bool(binary_out))
    result = client.infer("sircplus", [images], outputs=outputs, request_id="mine")

    assert result.get_response()["id"] == "mine"
    assert ("data" in result.get_output("label")) == (binary_out is False)
    answers = [server.predict(path).json() for path in samples]
    for answer in answers:
        answer |= answer["prediction"]
        answer |= {"accepted": answer["decision"] == "accept"}
        answer |= {name: answer[name] or "" for name in ("reason", "explanation")}
    assert len(set(result.as_numpy("prediction_id"))) == len(samples)
    for name in set(names) - {"prediction_id"}:
        expected = pytest.approx([answer[name] for answer in answers], abs=5e-3)
        assert texts(result.as_numpy(name).tolist()) == expected, name


def test_a_bad_image_is_named_and_nothing_counts_as_a_decision(client, server, image):
    before = server.metric("sircplus_decisions_total")
    with pytest.raises(InferenceServerException, match="Image 1: This is not a JPEG"):
        client.infer("sircplus", [tensor([image, b"text"])])
    with pytest.raises(InferenceServerException, match="The only model is `sircplus`"):
        client.infer("sircplus", [tensor([image])], model_version="2")
    assert server.metric("sircplus_decisions_total") == before


@pytest.mark.parametrize(
    ("changes", "naming"),
    [
        ({"datatype": "FP32"}, "BYTES"),
        ({"name": "pixels"}, "`image`"),
        ({"shape": [2]}, "must match"),
        ({"shape": [1, 3, 32, 32]}, "[N]"),
        ({"parameters": {"binary_data_size": 5}}, "binary_data_size"),
    ],
)
def test_a_wrong_tensor_is_explained(server, changes, naming):
    given = {"name": "image", "datatype": "BYTES", "shape": [1], "data": ["AAAA"]} | changes
    response = server.client.post(INFER, json={"inputs": [given]})
    assert_error(response, 422, "invalid_request", naming)


def test_wrong_lengths_are_explained(server):
    head = (
        b'{"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1],'
        b' "parameters": {"binary_data_size": 6}}]}'
    )
    for length, naming in ((len(head), "past the end"), (999, "JSON part"), (-1, "JSON part")):
        headers = {"Inference-Header-Content-Length": str(length)}
        response = server.client.post(INFER, content=head + b"\xff\0\0\0ab", headers=headers)
        assert_error(response, 422, "invalid_request", naming)
