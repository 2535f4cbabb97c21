"""ODIN (Liang, Li and Srikant): max softmax(v(x′) / T), after a small step that raises it.

x′ = x − ε · sign ∇ₓ CE(v / T, ŷ), where x is the model's normalized input.
"""

from collections.abc import Callable

import numpy as np
import torch

from sircplus.arrays import Array
from sircplus.errors import UsageError
from sircplus.images.preprocessing import Preprocessing
from sircplus.scores.softmax import Softmax
from sircplus_calibration.graph.network import normalized

Form = Callable[[torch.Tensor], torch.Tensor]

_TOLERANCE = 0.03
# A model may end in a softmax or a sigmoid, which the bundle's graph leaves out.
_FORMS: tuple[Form, ...] = (
    lambda outputs: outputs,
    lambda outputs: outputs.clamp_min(1e-44).log(),
    lambda outputs: outputs.logit(1e-12),
)


class Odin:
    def __init__(
        self,
        module: torch.nn.Module,
        preprocessing: Preprocessing,
        temperature: float,
        epsilon: float,
        device: str = "cpu",
    ) -> None:
        self._device = device if torch.cuda.is_available() else "cpu"
        self._module = module.to(self._device)
        self._preprocessing = preprocessing
        self._temperature, self._epsilon = temperature, epsilon
        self._form = _FORMS[0]

    def match(self, pixels: Array, expected: Array) -> None:
        """Find how the module gives the `expected` logits, and refuse one that does not."""
        advice = "ODIN needs the model and the weights (--checkpoint) that were calibrated."
        wanted = expected - expected.max(axis=1, keepdims=True)
        for self._form in _FORMS:
            try:
                logits = self._logits(self._inputs(pixels)).cpu().numpy()
            except Exception as error:
                raise UsageError(
                    f"--model fails on the bundle's input: {error} {advice}"
                ) from error
            gaps = logits - logits.max(axis=1, keepdims=True)
            if gaps.shape == wanted.shape and (
                np.abs(gaps - wanted).max() <= _TOLERANCE * max(1, np.abs(wanted).max())
            ):
                return
        raise UsageError(f"--model does not give the outputs of the bundle's network. {advice}")

    def confidence(self, pixels: Array) -> Array:
        """−log(1 − ODIN), which has its order and cannot saturate."""
        inputs = self._inputs(pixels).requires_grad_()
        with torch.enable_grad():
            scaled = self._logits(inputs) / self._temperature
            loss = torch.nn.functional.cross_entropy(scaled, scaled.argmax(dim=1), reduction="sum")
            (gradient,) = torch.autograd.grad(loss, inputs)
        logits = self._logits(inputs.detach() - self._epsilon * gradient.sign())
        return -Softmax(logits.cpu().numpy(), self._temperature).log_doubt

    def _inputs(self, pixels: Array) -> torch.Tensor:
        return torch.from_numpy(normalized(pixels, self._preprocessing)).to(self._device)

    def _logits(self, inputs: torch.Tensor) -> torch.Tensor:
        logits = self._form(self._module(inputs).reshape(len(inputs), -1).double())
        return torch.cat([-logits, logits], dim=1) / 2 if logits.shape[1] == 1 else logits
