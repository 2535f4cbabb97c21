import copy

import numpy as np
import pytest
import torch
from pytorch_ood.detector import ODIN
from sklearn.metrics import roc_auc_score
from torch import nn

from sircplus.errors import UsageError
from sircplus.images.decoding import decode
from sircplus.images.preprocessing import Preprocessing
from sircplus_calibration import evaluate
from sircplus_calibration.demo.model import DigitNet
from sircplus_calibration.evaluation.image_sets import noise_image
from sircplus_calibration.evaluation.odin import Odin

GREY = Preprocessing(size=(32, 32), resize=(32, 32), fit="squash", channels=1, mean=(1,), std=(1,))


def inputs(pixels):
    return torch.tensor(pixels.transpose(0, 3, 1, 2) / 255 - 1, dtype=torch.float32)


def frozen(*layers):
    return copy.deepcopy(nn.Sequential(*layers)).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def paths(digits):
    return sorted((digits / "test").glob("*/*.png"))


@pytest.fixture(scope="module")
def pixels(paths):
    return np.stack([decode(path, GREY) for path in paths])


@pytest.mark.parametrize(("temperature", "epsilon"), [(1000, 0.0014), (10, 0.02)])
@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(dim=1)], ids=["logits", "softmax"])
def test_it_matches_pytorch_ood(digit_net, pixels, ending, temperature, epsilon):
    network, batch = frozen(digit_net), pixels[::10]
    odin = Odin(frozen(digit_net, ending), GREY, temperature, epsilon)
    odin.match(batch, network(inputs(batch)).numpy())
    expected = -ODIN(network, eps=epsilon, temperature=temperature).predict(inputs(batch))
    assert 1 - np.exp(-odin.confidence(batch)) == pytest.approx(expected.numpy(), rel=5e-6)


def test_one_sigmoid_output_worked_by_hand():
    """The step moves a linear model's logit away from zero by ε‖w‖₁."""
    torch.manual_seed(0)
    linear = frozen(nn.Flatten(), nn.Linear(1024, 1))
    batch = np.random.default_rng(0).integers(256, size=(5, 32, 32, 1), dtype=np.uint8)
    logit = linear(inputs(batch)).numpy()
    odin = Odin(frozen(linear, nn.Sigmoid()), GREY, 2, 0.01)
    odin.match(batch, np.hstack([-logit, logit]) / 2)
    moved = np.abs(logit[:, 0]) + 0.01 * linear[1].weight.abs().sum().item()
    assert odin.confidence(batch) == pytest.approx(np.logaddexp(0, moved / 2), rel=1e-4)


def test_evaluate_adds_it(bundle, digits, digit_net, paths, pixels):
    found = evaluate(
        bundle, id=digits / "test", ood="noise", noise_images=20, model=digit_net, precision="fp32"
    )
    network = frozen(digit_net)
    right = network(inputs(pixels)).argmax(1).numpy() == [int(path.parent.name) for path in paths]
    noise = np.stack([decode(noise_image(index), GREY) for index in range(20)])
    scores = -ODIN(network).predict(inputs(np.concatenate([pixels[right], noise])))
    expected = roc_auc_score([1] * right.sum() + [0] * 20, scores)
    assert found.scores["odin"].ood_auroc.value == pytest.approx(expected, abs=1e-3)


def test_another_model_is_refused(bundle, digits, digit_onnx):
    for model, cause in [
        (DigitNet(), "does not give the outputs"),
        (nn.Linear(3, 10), "fails on the bundle's input"),
        (digit_onnx, "needs gradients"),
    ]:
        with pytest.raises(UsageError, match=cause):
            evaluate(bundle, id=digits / "test", model=model)
