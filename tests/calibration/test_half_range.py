import copy

import numpy as np
import onnx.parser
import pytest
import torch
from torch import nn

from sircplus.bundle.reading import Bundle
from sircplus.errors import UsageError
from sircplus_calibration.graph.precision import check_half_range
from tests.calibration.test_models import imported


def amplifier(gain):
    """Its hidden values reach `gain` on a white image, and a clip then hides them."""
    first = nn.Conv2d(1, 2, 1, bias=False)
    second = nn.Conv2d(2, 2, 1, bias=False)
    nn.init.constant_(first.weight, 100)
    nn.init.constant_(second.weight, gain / 200)
    model = nn.Sequential(first, nn.ReLU(), second, nn.ReLU6(), nn.Flatten(), nn.Linear(32, 2))
    return imported(model, input_size=4, channels=1, resize="squash", mean=0, std=1).graph


def test_an_overflow_is_found_though_the_samples_and_the_outputs_do_not_show_it():
    dim = np.ones((2, 4, 4, 1), np.uint8)
    check_half_range(amplifier(10_000), dim)
    with pytest.raises(UsageError, match="reach 70,000"):
        check_half_range(amplifier(70_000), dim)


def test_the_outputs_count_too():
    graph = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        net (uint8[n, 4, 4, 1] pixels) => (float[n, 4, 4, 1] logits) <float gain = {1000.0}> {
            values = Cast<to = 1>(pixels)
            logits = Mul(values, gain)
        }""")
    with pytest.raises(UsageError, match="reach 255,000"):
        check_half_range(graph.SerializeToString(), np.ones((1, 4, 4, 1), np.uint8))


def test_a_model_that_overflows_gets_no_fp16_from_a_cpu(calibrate_digits, digit_net):
    net = copy.deepcopy(digit_net)
    *_, before_last, last = (m for m in net.modules() if isinstance(m, nn.Linear | nn.BatchNorm2d))
    with torch.no_grad():  # the same function, with features 100,000 times as large
        before_last.weight *= 1e5
        before_last.bias *= 1e5
        last.weight /= 1e5
    bundle = calibrate_digits(net, precision="fp16", device="cpu", recipe="paper")
    manifest = Bundle.open(bundle).manifest
    assert list(manifest.operating_points) == ["fp32"]
    assert "could overflow" in " ".join(manifest.provenance.notes + manifest.provenance.warnings)
