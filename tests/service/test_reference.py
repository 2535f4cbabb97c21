"""docs/http-api.md: its examples run, and its tables match the service."""

import json
import re
import shutil

import pytest

from sircplus.errors import SircplusError
from sircplus_service.errors import error_codes
from sircplus_service.http import open_inference_messages as messages
from sircplus_service.settings import Settings
from tests.support.docs import ROOT, code_blocks, run_python, run_shell

PAGE = "docs/http-api.md"


@pytest.fixture
def run(server, accepted, rejected, tmp_path):
    shutil.copy(accepted, tmp_path / "digit.png")
    shutil.copy(rejected, tmp_path / "other.png")

    def output(runner, example):
        return runner(example.replace("127.0.0.1:8080", f"127.0.0.1:{server.port}"), tmp_path)

    return output


def table(heading):
    """The rows under a heading, by their first cell."""
    section = (ROOT / PAGE).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", section, re.M)
    return {name: second for first, second in rows for name in re.findall("`(.*?)`", first)}


def test_the_curl_examples(run):
    outputs = [run(run_shell, example) for example in code_blocks(PAGE, "sh")]
    decisions = [re.findall(r'"decision":"(\w+)"', output) for output in outputs]
    assert decisions == [["accept"] * 3, ["accept", "reject"], [], ["accept"]]
    assert json.loads(outputs[2])["label"] is None


def test_the_python_examples(run, accepted):
    plain, triton = (run(run_python, code) for code in code_blocks(PAGE, "python"))
    assert plain.startswith(f"digit.png is {accepted.stem[-1]}\nother.png needs a person: un")
    assert triton.startswith("[b'accept' b'reject']")


def test_the_answer_and_the_error(server, image):
    assert list(table("The answer")) == list(server.predict(image).json())
    (shown,) = map(json.loads, code_blocks(PAGE, "json"))
    assert server.predict(b"", headers={"X-Request-ID": shown["request_id"]}).json() == shown


def test_the_error_codes():
    kinds = [SircplusError]
    for kind in kinds:
        kinds += kind.__subclasses__()
    assert table("Errors") == {k.code: str(k.status) for k in kinds if k.code in error_codes()}


def test_the_options_and_their_defaults():
    listed = table("Limits") | table("Options")
    for name, field in Settings.model_fields.items():
        if name != "bundle":
            shown = listed.pop(f"--{name.replace('_', '-')}")
            assert not field.default or shown == str(field.default).removesuffix(".0"), name
    assert not listed


def test_the_output_tensors():
    types = {name: output.datatype for name, output in messages.OUTPUTS.items()}
    assert table("Open Inference Protocol") == types
