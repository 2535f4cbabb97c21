"""`--fast-model auto`: the pretrained networks from which a first stage may be built."""

from dataclasses import dataclass, replace

from sircplus.errors import UsageError
from sircplus_calibration.encoders import Automatic, load_encoder
from sircplus_calibration.graph.network import Network
from sircplus_calibration.inputs import Inputs, load_fast_model
from sircplus_calibration.options import CalibrateOptions
from sircplus_calibration.run_log import RunLog

_SMALL = "mobilenetv4_conv_small.e2400_r224_in1k"
# Each list has the quickest first.
CLASSIFIERS = [_SMALL, "efficientnet_lite0.ra_in1k"]
ENCODERS = [Automatic("--fast-checkpoint", _SMALL, side) for side in (128, 224)]
_IMAGENET_ENDS = {0: ("n01440764", "tench"), 999: ("n15075141", "toilet tissue")}


@dataclass(frozen=True)
class Candidates:
    """With `need_heads` they are encoders, whose logits mean nothing yet."""

    networks: list[Network]
    need_heads: bool


def load_candidates(options: CalibrateOptions, inputs: Inputs, log: RunLog) -> Candidates:
    """Before any pass over the images, so that a failed download costs none."""
    shared, given = inputs.preprocessing, options.fast_checkpoint
    with log.step("Loading the candidates for the fast model"):
        if _is_imagenet(inputs) and not given:
            each = (replace(options, fast_model=f"timm:{name}") for name in CLASSIFIERS)
            return Candidates([load_fast_model(o, inputs.main, shared, log) for o in each], False)
        if inputs.train is None:
            raise UsageError(
                "--fast-model auto learns your classes from --train. Give some images there; they "
                "need no labels."
            )
        networks: dict[tuple[int, int], Network] = {}
        for automatic in ENCODERS:
            encoder = load_encoder(str(given or "auto"), automatic)
            size = encoder.preprocessing.size
            # Enlarging the main model's pixels would cost time and show nothing more.
            if not networks or (size not in networks and size[0] <= max(shared.size)):
                name = f"{encoder.name} at {size[0]} px"
                networks[size] = replace(encoder.network(shared=shared), name=name)
        return Candidates(list(networks.values()), True)


def _is_imagenet(inputs: Inputs) -> bool:
    classes = inputs.classes
    return inputs.main.class_count == 1000 and all(
        any(output in classes.candidates(name) for name in names)
        for output, names in _IMAGENET_ENDS.items()
    )
