"""Naming the tool that wrote a file which sircplus cannot take, and how to convert that file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sircplus.errors import UsageError

_LOOKED_AT_BYTES = 1 << 20
_TO_CSV = (
    ". sircplus takes a CSV, or JSON Lines, with a path and a `label` for each image. "
    '"Other tools\' exports" in docs/data.md shows how to convert it.'
)
# By a pattern in the file's bytes.
LABEL_FILES = {
    rb"\APAR1": "a Parquet file" + _TO_CSV,
    rb'"source-ref"': "a SageMaker Ground Truth manifest" + _TO_CSV,
    rb'"imageGcsUri"|UNASSIGNED,gs://': "a Vertex AI export" + _TO_CSV,
    rb'(?s)\A\s*{\s*"classes".*"labels":\s*{': "a FiftyOne export" + _TO_CSV,
    rb"<annotations>": "a CVAT export" + _TO_CSV,
}
_FROM_FASTAI = (
    ", whose head is its own. Export `learn.model` with torch.onnx.export, and give the .onnx file "
    "as --model; or pass --model file.py:function that returns `learn.model`."
)
LORA = (
    "a LoRA adapter, which is only a change to another model. Call its merge_and_unload(), save "
    "that with save_pretrained, and give --model hf:FOLDER."
)
CHECKPOINTS = {
    rb"ultralytics\.nn": "an Ultralytics checkpoint, which holds code. Run `yolo export "
    "model=best.pt format=onnx` on it, and give the .onnx file as --model.",
    rb"fastai\.learner": "a fastai learner" + _FROM_FASTAI,
    rb"(?s)\A(?=.*\0\0\x001\.8\.weight)(?=.*\0\0\x001\.2\.running_mean)": "in fastai's layout"
    + _FROM_FASTAI,
    rb"lora_A\.": LORA,
}


@contextmanager
def naming_formats(path: Path, formats: dict[bytes, str]) -> Iterator[None]:
    """If the file is refused and has one of these formats, say that instead."""
    try:
        yield
    except UsageError as error:
        with suppress(OSError), path.open("rb") as file:
            start = file.read(_LOOKED_AT_BYTES)
            for pattern, advice in formats.items():
                if re.search(pattern, start):
                    raise UsageError(f"{path} is {advice}") from error
        raise
