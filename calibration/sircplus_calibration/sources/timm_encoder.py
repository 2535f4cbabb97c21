"""A timm model without its classifier: by name, or from a folder or file for offline use."""

from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from sircplus.errors import UsageError, first_line
from sircplus.images.preprocessing import Preprocessing
from sircplus_calibration.sources.source import Export
from sircplus_calibration.sources.torch_source import TorchSource

# Some are published for 518 pixels, which takes a CPU half a second an image.
_LARGEST_SIDE = 224


class _Pooled(nn.Module):
    """A transformer's class token beside its mean patch; otherwise what its classifier read."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, images: torch.Tensor) -> Any:
        features = self.inner.forward_features(images)
        prefix = getattr(self.inner, "num_prefix_tokens", 0)
        if features.ndim != 3 or not prefix:
            return self.inner.forward_head(features, pre_logits=True)
        parts = features[:, 0], features[:, prefix:].mean(dim=1)
        return torch.cat([nn.functional.normalize(part) for part in parts], dim=1)


class _FusableGelu(nn.Module):
    """GELU in the order of operations that ONNX Runtime fuses, which the exporter's is not."""

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values * (torch.erf(values / 2**0.5) + 1) * 0.5


def export_timm_encoder(
    spec: str, side: int | None, option: str, automatic_name: str, automatic_side: int
) -> tuple[str, Export, Preprocessing]:
    """Its name, its graph and its input, for a `spec` of `load_encoder`."""
    name, local = spec.removeprefix("timm:"), Path(spec)
    arguments: dict[str, Any] = {"pretrained": True}
    if spec == "auto":
        name = automatic_name
    elif local.is_dir():
        name = f"local-dir:{local}"
    elif local.is_file():
        name, arguments["pretrained_cfg_overlay"] = automatic_name, {"file": spec}
    elif ":" not in name and not timm.is_model(name):
        raise UsageError(f"timm has no model {name!r}. Check {option}, or give it auto.")
    try:
        with torch.device("meta"):
            config: Any = timm.create_model(name).pretrained_cfg
        is_automatic = automatic_name.partition(".")[0] == config["architecture"]
        side = side or (
            automatic_side if is_automatic else min(config["input_size"][1], _LARGEST_SIDE)
        )
        sized: dict[str, Any] = {"img_size": side} if config.get("fixed_input_size") else {}
        module = timm.create_model(name, **arguments, **sized)
    except Exception as error:  # the hub's, the file's and the architecture's share no base class
        cause = first_line(error).rstrip(".")
        raise UsageError(
            f"The encoder {spec if local.exists() else name} cannot be loaded: {cause}. To work "
            f"offline, run `hf download timm/{automatic_name if local.exists() else name} "
            f"--local-dir encoder` on a machine that is online, copy that folder here, and give "
            f"{option} encoder."
        ) from error
    own = Preprocessing(
        size=(side, side),
        resize=(side, side),
        fit="squash",
        interpolation="bicubic",
        resizer="simd",
        mean=config["mean"],
        std=config["std"],
    )
    for path, layer in list(module.named_modules()):
        if isinstance(layer, nn.GELU) and layer.approximate == "none":
            module.set_submodule(path, _FusableGelu())
    source = TorchSource(_Pooled(module))
    source.name = f"timm:{config['architecture'] if local.is_dir() else name}"
    return source.name, source.export(own), own
