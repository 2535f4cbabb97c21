"""A user's own model: ResNet-50 at 224 px, with its last stage fine-tuned on a task's `train`."""

from pathlib import Path

import timm
import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import ImageFolder

ARCHITECTURE = "resnet50.tv_in1k"
_EPOCHS = 4


def fine_tune(folder: Path, out: Path) -> None:
    """By timm's and torchvision's own pipeline, with nothing from sircplus."""
    torch.manual_seed(0)
    images = ImageFolder(folder)
    model = timm.create_model(ARCHITECTURE, pretrained=True, num_classes=len(images.classes))
    model = model.eval().to(memory_format=torch.channels_last)
    images.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    stem = (model.conv1, model.bn1, model.act1, model.maxpool)
    frozen = torch.nn.Sequential(*stem, model.layer1, model.layer2, model.layer3)
    tuned = torch.nn.Sequential(model.layer4, model.global_pool, model.fc).train()

    with torch.no_grad(), torch.autocast("cpu"):  # the frozen stages run once
        activations = torch.cat([frozen(batch) for batch, _ in DataLoader(images, 16)])
    rows = TensorDataset(activations, torch.tensor(images.targets))
    batches = DataLoader(rows, 32, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(tuned.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 5e-4, total_steps=_EPOCHS * len(batches)
    )
    for _ in range(_EPOCHS):
        for batch, labels in batches:
            with torch.autocast("cpu"):
                loss = torch.nn.functional.cross_entropy(tuned(batch), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    out.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, out)
