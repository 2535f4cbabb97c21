"""transformers classifiers, built here: the served graph must give their pipeline's answers."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from scipy.special import softmax

from sircplus.errors import UsageError
from sircplus_calibration.data.classes import Classes
from sircplus_calibration.graph.network import build_network
from sircplus_calibration.sources.hugging_face import declared_by_processor
from sircplus_calibration.sources.input_options import InputOptions, resolve_preprocessing
from sircplus_calibration.sources.loading import load_source
from sircplus_calibration.sources.source import imagenet_entries, own_entries
from tests.calibration.test_models import run

NAMES = ["pear", "fig", "apple"]
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3, 4, 3), "u1")).resize(
    (96, 64)
)


def vit(kind=transformers.ViTForImageClassification):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 32, "patch_size": 16}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
    torch.manual_seed(0)
    return kind(transformers.ViTConfig(id2label=dict(enumerate(NAMES)), **sizes, **layers))


def test_a_saved_model_answers_as_its_pipeline(tmp_path):
    vit().save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=32, image_std=[0.2, 0.3, 0.4]).save_pretrained(tmp_path)
    source = load_source(f"hf:{tmp_path}")
    assert source.name == f"hf:{tmp_path.name}"
    preprocessing = resolve_preprocessing("", source.declared, InputOptions())
    network = build_network(source, preprocessing, preprocessing)
    ours = softmax(run(network, preprocessing.apply(PICTURE)[None]).logits[0])
    theirs = transformers.pipeline("image-classification", str(tmp_path), device="cpu")(PICTURE)
    expected = {answer["label"]: answer["score"] for answer in theirs}
    assert dict(zip(network.class_entries, ours, strict=True)) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("ConvNext", (384, 384, "squash")),
        ("DeiT", (224, 256, "squash")),
        ("MobileNetV2", (224, 256, "crop")),
        ("CLIP", (224, 224, "crop")),
        ("PoolFormer", (224, 248, "crop")),
        ("EfficientNet", (346, 346, "squash")),
        ("Levit", None),  # it enlarges by a factor that its settings do not show
    ],
)
def test_a_processor_is_reproduced_or_the_user_is_asked(kind, expected, tmp_path):
    vit().save_pretrained(tmp_path)
    getattr(transformers, f"{kind}ImageProcessor")().save_pretrained(tmp_path)
    declared = load_source(f"hf:{tmp_path}").declared
    if expected is None:
        with pytest.raises(UsageError, match="--resize"):
            resolve_preprocessing("", declared, InputOptions())
    else:
        used = resolve_preprocessing("", declared, InputOptions())
        assert (used.size[0], used.resize[0], used.fit) == expected


def test_a_crop_between_two_pixels_falls_where_the_processor_puts_it():
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 28}, do_normalize=False)
    declared = declared_by_processor(processor.to_dict())
    ours = resolve_preprocessing("", declared, InputOptions(channels=3))
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 70, 3), "u1"))
    theirs = 255 * processor(noise, return_tensors="pt").pixel_values[0].permute(1, 2, 0)
    assert np.abs(ours.apply(noise) - theirs.numpy()).mean() < 0.05


def test_a_backbone_gets_no_random_head(tmp_path):
    vit(transformers.ViTModel).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="no weights for classifier"):
        load_source(f"hf:{tmp_path}")


def test_a_folder_or_a_hub_name_without_the_prefix(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for spec in (str(tmp_path), "microsoft/resnet-50"):
        with pytest.raises(UsageError, match=f"hf:{spec}"):
            load_source(spec)


def test_imagenet_names_answer_to_wordnet_ids_and_placeholders_are_no_names():
    names = [entry.partition(" ")[2] for entry in imagenet_entries(1000)]
    assert Classes.from_entries(own_entries(names, 1000)).candidates("n01443537") == [1]
    assert own_entries(names[::-1], 1000) == names[::-1]
    assert own_entries(["LABEL_0", "LABEL_1"], 2) is None


def logits_of(source):
    return source.observe(np.ones((1, 3, 32, 32), "f4")).outputs


@pytest.mark.parametrize("classes", [3, 5])
def test_fine_tuned_weights_load_from_their_folder_or_onto_the_base(classes, tmp_path):
    (model := vit()).save_pretrained(tmp_path / "base")
    model.classifier = torch.nn.Linear(8, classes)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn(weight.shape)
    model.save_pretrained(tuned := tmp_path / "tuned")
    expected = model.eval()(torch.ones(1, 3, 32, 32)).logits.detach().numpy()
    for given in ([f"hf:{tuned}"], [f"hf:{tmp_path}/base", tuned / "model.safetensors"]):
        np.testing.assert_allclose(logits_of(load_source(*given)), expected, atol=1e-5)


def test_a_saved_processor_is_put_on_trial(tmp_path):
    vit().save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=32).save_pretrained(tmp_path)
    assert {"crop", "levels", "bgr"} <= load_source(f"hf:{tmp_path}").declared.assumed


def test_what_is_no_whole_model_says_what_to_give(tmp_path):
    vit().save_pretrained(tmp_path / "output/checkpoint-30")
    with pytest.raises(UsageError, match=r"Trainer's output.*hf:.*checkpoint-30"):
        load_source(f"hf:{tmp_path}/output")
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(UsageError, match=r"LoRA adapter.*merge_and_unload"):
        load_source(f"hf:{tmp_path}")
    transformers.Siglip2ImageProcessor().save_pretrained(tmp_path / "output/checkpoint-30")
    with pytest.raises(UsageError, match=r"NaFlex.*not supported"):
        load_source(f"hf:{tmp_path}/output/checkpoint-30")
