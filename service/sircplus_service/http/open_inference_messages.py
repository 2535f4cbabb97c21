"""The Open Inference Protocol's messages, with the binary tensor extension."""

import json
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, NonNegativeInt

from sircplus.errors import UsageError
from sircplus.prediction import Prediction
from sircplus_service.http.json_images import LONGEST_TEXT, JsonImages
from sircplus_service.http.slices import copy_of
from sircplus_service.inference.order import Upload

HEADER_LENGTH = "Inference-Header-Content-Length"
INPUT_NAME = "image"

_LENGTH = struct.Struct("<I")
_PACKED_AS = {"FP64": "d", "INT64": "q", "BOOL": "?"}


class Output(NamedTuple):
    datatype: str
    read: Callable[[Prediction], Any]


OUTPUTS = {
    "label": Output("BYTES", lambda answer: answer.prediction.label),
    "confidence": Output("FP64", lambda answer: answer.confidence),
    "decision": Output("BYTES", lambda answer: answer.decision),
    "accepted": Output("BOOL", lambda answer: answer.accepted),
    "reason": Output("BYTES", lambda answer: answer.reason or ""),
    "class_index": Output("INT64", lambda answer: answer.prediction.class_index),
    "probability": Output("FP64", lambda answer: answer.prediction.probability),
    "threshold": Output("FP64", lambda answer: answer.threshold),
    "percentile": Output("FP64", lambda answer: answer.percentile),
    "stage": Output("INT64", lambda answer: answer.stage),
    "bundle_id": Output("BYTES", lambda answer: answer.bundle_id),
    # A tensor has no null, and JSON no NaN.
    "chance_right": Output("FP64", lambda a: -1.0 if a.chance_right is None else a.chance_right),
    "explanation": Output("BYTES", lambda answer: answer.explanation or ""),
    "prediction_id": Output("BYTES", lambda answer: answer.prediction_id),
}


class TensorParameters(BaseModel):
    binary_data_size: NonNegativeInt | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False


class InputTensor(BaseModel):
    name: str
    shape: list[NonNegativeInt]
    datatype: str
    parameters: TensorParameters | None = None
    data: list[str] | list[list[str]] | None = None


class RequestedOutput(BaseModel):
    name: str
    parameters: TensorParameters | None = None


class InferenceRequest(BaseModel):
    id: str | None = Field(None, max_length=LONGEST_TEXT)
    parameters: TensorParameters | None = None
    inputs: list[InputTensor]
    outputs: list[RequestedOutput] | None = None


def request_schema() -> dict[str, Any]:
    """The request's JSON schema with each `$ref` written out, since OpenAPI could not find it."""
    schema = InferenceRequest.model_json_schema()
    parts = schema.pop("$defs")

    def in_place(node: dict[str, Any]) -> Any:
        if "$ref" not in node:
            return node
        return json.loads(json.dumps(parts[node["$ref"].rpartition("/")[2]]), object_hook=in_place)

    return dict(json.loads(json.dumps(schema), object_hook=in_place))


def read_request(
    body: bytes, header_length: str | None, limit: int
) -> tuple[InferenceRequest, list[Upload]]:
    """The body's JSON part and its images. Reading stops at one more than `limit` images."""
    length = len(body)
    if header_length is not None:
        if not (
            header_length.isdecimal() and len(header_length) < 20 and int(header_length) <= length
        ):
            raise UsageError(f"{HEADER_LENGTH} must be the length of the body's JSON part.")
        length = int(header_length)
    parsed = JsonImages(InferenceRequest, body, limit, end=length)
    tensor = _checked_input(parsed.message)
    elements: Iterator[Upload]
    if tensor.parameters and tensor.parameters.binary_data_size is not None:
        if tensor.parameters.binary_data_size != len(body) - length:
            raise UsageError("binary_data_size is not the size of the body's binary part.")
        elements = _split(memoryview(body)[length:])
    else:  # JSON can only carry files as base64
        rows = ([row] if isinstance(row, str) else row for row in tensor.data or ())
        elements = (parsed.image(text) for row in rows for text in row)
    images = list(islice(elements, limit + 1))
    if not images or len(images) != min(math.prod(tensor.shape), limit + 1):
        raise UsageError(f"The shape {tensor.shape} must match the number of images, at least one.")
    return parsed.message, images


def _checked_input(request: InferenceRequest) -> InputTensor:
    if [(given.name, given.datatype) for given in request.inputs] != [(INPUT_NAME, "BYTES")]:
        raise UsageError(f"The model takes one input: `{INPUT_NAME}`, of BYTES, with image files.")
    if any(output.name not in OUTPUTS for output in request.outputs or ()):
        raise UsageError(f"Unknown output. The outputs are: {', '.join(OUTPUTS)}.")
    if request.inputs[0].shape[1:] not in ([], [1]) or len(request.outputs or ()) > len(OUTPUTS):
        raise UsageError("The input's shape must be [N] or [N, 1], and each output is named once.")
    return request.inputs[0]


def build_response(
    request: InferenceRequest, answers: Sequence[Prediction], head: dict[str, str]
) -> tuple[bytes, bytes]:
    """The response's JSON part and its binary part."""
    all_binary = bool(request.parameters and request.parameters.binary_data_output)
    outputs, blobs = [], []
    for wanted in request.outputs or [RequestedOutput(name=name) for name in OUTPUTS]:
        datatype, read = OUTPUTS[wanted.name]
        values = list(map(read, answers))
        output: dict[str, Any] = {"name": wanted.name, "datatype": datatype, "shape": [len(values)]}
        binary = wanted.parameters.binary_data if wanted.parameters else None
        if all_binary if binary is None else binary:
            blobs.append(_pack(datatype, values))
            output["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            output["data"] = values
        outputs.append(output)
    return json.dumps(head | {"outputs": outputs}).encode(), b"".join(blobs)


def _split(binary: memoryview) -> Iterator[bytes]:
    end = 0
    while end < len(binary):
        start = end + _LENGTH.size
        end = start + int.from_bytes(binary[end:start], "little")
        if end > len(binary):
            raise UsageError("A BYTES element runs past the end of the body.")
        yield copy_of(binary[start:end])


def _pack(datatype: str, values: list[Any]) -> bytes:
    if datatype == "BYTES":
        return b"".join(_LENGTH.pack(len(text)) + text for text in map(str.encode, values))
    return struct.pack(f"<{len(values)}{_PACKED_AS[datatype]}", *values)
