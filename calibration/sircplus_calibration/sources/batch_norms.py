"""How a network's activations compare with those that its batch norms saw in training."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from sircplus.arrays import Array


@contextmanager
def watching_batch_norms(module: nn.Module) -> Iterator[list[Array]]:
    """Collects, for the last quarter of the batch norms, each channel's mean and mean square.

    Both are in units of the layer's running statistics, so that training's images give 0 and 1.
    The early layers would follow how large objects appear, which augmentation changes. The late
    ones follow how much of their small map is border, which depends on the input size alone.
    """
    moments: list[Array] = []

    def watch(layer: nn.BatchNorm2d, inputs: tuple[torch.Tensor, ...]) -> None:
        values = nn.functional.batch_norm(
            inputs[0], layer.running_mean, layer.running_var, eps=layer.eps
        )
        both = [values.mean((0, 2, 3)), values.square().mean((0, 2, 3))]
        moments.append(torch.stack(both).numpy())

    layers = [m for m in module.modules() if isinstance(m, nn.BatchNorm2d) and _has_learnt(m)]
    with ExitStack() as hooks:
        for layer in layers[len(layers) * 3 // 4 :]:
            hooks.enter_context(layer.register_forward_pre_hook(watch))
        yield moments


def _has_learnt(layer: nn.BatchNorm2d) -> bool:
    return layer.running_mean is not None and bool(layer.running_mean.any())
