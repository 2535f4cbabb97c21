"""A model that the user has exported to ONNX already."""

from pathlib import Path
from typing import Self

import numpy as np
import onnx

from sircplus.arrays import Array
from sircplus.backends.onnx_runtime import open_session
from sircplus.errors import UsageError
from sircplus.images.preprocessing import Preprocessing
from sircplus_calibration.sources.source import Declared, Export, Observation, imagenet_entries


class OnnxSource:
    def __init__(self, path: Path) -> None:
        self.name = path.name
        if not path.is_file():
            raise UsageError(f"The model file {path} does not exist.")
        try:
            self._model = onnx.load(path, format="protobuf")
            self._session = open_session(self._model.SerializeToString())
        except Exception as error:  # protobuf's and ONNX Runtime's errors share no base class
            raise UsageError(f"{path} is not an ONNX model that can be run: {error}") from error
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4:
            found = ", ".join(f"{given.name} {given.shape}" for given in inputs)
            raise UsageError(
                f"{path} must take one batch of images, with four axes. It takes: {found}."
            )
        self._input = inputs[0]
        # Exports often put the winning class's number before the scores.
        self._model.graph.output.sort(key=_is_integer)
        self._batch, *axes = (
            n if isinstance(n, int) and n > 0 else None for n in self._input.shape
        )
        self._channels_last = axes[0] not in (1, 3) and axes[2] in (1, 3)
        channels, height, width = (axes[2], *axes[:2]) if self._channels_last else axes
        size = (height, width) if height and width else None
        self.declared = Declared(
            size=size, size_is_fixed=size is not None, channels=channels, assumed=frozenset({"bgr"})
        )

    def class_entries(self, count: int) -> list[str] | None:
        return imagenet_entries(count)

    def export(self, preprocessing: Preprocessing) -> Export:
        if (channels := self.declared.channels) not in (None, preprocessing.channels):
            raise UsageError(f"{self.name} takes {channels} channel(s). Omit --channels.")
        return Export(self._model, self._run, self._channels_last)

    def observe(self, inputs: Array) -> Observation:
        return Observation(self._run(inputs))

    def switched(self, ema: bool | None, transform_input: bool | None) -> Self:
        return self

    def _run(self, inputs: Array) -> Array:
        declared = next(i for i in self._model.graph.input if i.name == self._input.name)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)
        inputs = inputs.transpose(0, 2, 3, 1) if self._channels_last else inputs
        if np.issubdtype(dtype, np.integer):
            inputs = inputs.round()
        batches = (np.stack([image.astype(dtype)] * (self._batch or 1)) for image in inputs)
        output = [self._model.graph.output[0].name]
        return np.stack([self._session.run(output, {self._input.name: b})[0][0] for b in batches])


def _is_integer(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type in (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
