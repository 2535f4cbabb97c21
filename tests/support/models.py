import warnings

import torch


def export(module, shape, path, *, dynamic=True):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            (torch.zeros(2 if dynamic else 1, *shape),),
            path,
            dynamic_shapes=({0: torch.export.Dim.DYNAMIC},) if dynamic else None,
            verbose=False,
        )
    return path
