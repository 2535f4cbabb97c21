"""Building a transformers image classifier, from the hub or a folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sircplus.errors import UsageError, first_line, needs_extra
from sircplus_calibration.option_groups import InputOptions
from sircplus_calibration.sources.input_options import resolve_preprocessing
from sircplus_calibration.sources.processor_config import declared_by_processor
from sircplus_calibration.sources.source import Declared

_LEVELS_APART = 1.0  # of 255, on average: libraries round the resize and the crop differently


def from_transformers(
    name: str, pretrained: bool, size: tuple[int, int] | None
) -> tuple[object, Declared]:
    """The module and its processor's preprocessing. No code that comes with it is run."""
    with needs_extra("hf", "A transformers model"):
        import transformers
    library: Any = transformers
    library.logging.disable_progress_bar()
    name, classifier = str(Path(name).expanduser()), library.AutoModelForImageClassification
    try:
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type == "timm_wrapper":
            place = "local-dir" if Path(name).is_dir() else "hf-hub"
            raise UsageError(f"{name} is a timm model. Use --model timm:{place}:{name}.")
        if pretrained:
            module, loading = classifier.from_pretrained(
                name, trust_remote_code=False, output_loading_info=True
            )
        else:
            if size and hasattr(config, "image_size"):
                config.image_size = size[0] if size[0] == size[1] else size
            module, loading = classifier.from_config(config, trust_remote_code=False), {}
    except UsageError:
        raise
    except Exception as error:  # the hub's, the configuration's and the weights' share no base
        cause = first_line(error)
        raise UsageError(
            f"transformers cannot load {name} as an image classifier: {cause} Give a model's name "
            "on the hub, or a folder written by `save_pretrained`."
        ) from error
    if missing := sorted(loading.get("missing_keys", ())):
        raise UsageError(
            f"{name} has no weights for {missing[0]}, so it is not a trained classifier. Give "
            "the folder in which fine-tuning saved the model."
        )
    try:
        processor = library.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):  # it was saved without one, so the user is asked
        return module, Declared()
    return module, _declared_by(processor, getattr(config, "num_channels", 3))


def _declared_by(processor: Any, channels: int) -> Declared:
    """Its settings are believed only if they give the pixels that the processor itself gives."""
    stated = {key: value for key, value in processor.to_dict().items() if value is not None}
    config = {"do_normalize": False, "do_center_crop": False} | stated
    declared = replace(declared_by_processor(config), channels=channels)
    if not (declared.size and declared.fit and declared.mean):
        return declared
    ours = resolve_preprocessing("The model", declared, InputOptions())
    down = Image.linear_gradient("L")
    ramps = [down, down.transpose(Image.Transpose.ROTATE_90), Image.new("L", down.size, 40)]
    picture = (Image.merge("RGB", ramps) if channels == 3 else down).resize((600, 400))
    theirs = np.asarray(processor(images=picture, return_tensors="pt")["pixel_values"])
    if theirs.shape[1:] == (channels, *ours.size):
        levels = 255 * (theirs[0].transpose(1, 2, 0) * ours.std + ours.mean)
        apart = np.abs(levels - ours.apply(picture)[..., :: -1 if ours.bgr else 1]).mean((0, 1))
        # A crop may start one pixel further on.
        if apart.max() <= _LEVELS_APART + 255 / min(ours.resize):
            return declared
    return Declared(size=theirs.shape[-2:], channels=channels)
