"""A user's own task: ResNet-18's features with a linear head trained on `fruit`."""

from pathlib import Path

import timm
import torch
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

ARCHITECTURE = "resnet18.a1_in1k"


@torch.no_grad()
def train_fruit_model(folder: Path) -> torch.nn.Module:
    """By timm's and torchvision's own pipeline, with nothing from sircplus."""
    model = timm.create_model(ARCHITECTURE, pretrained=True, num_classes=0).eval()
    images = ImageFolder(
        folder, timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    )
    features = torch.cat([model(batch) for batch, _ in DataLoader(images, batch_size=16)])
    head = LogisticRegression(max_iter=1000).fit(features.numpy(), images.targets)
    model.reset_classifier(len(images.classes))
    model.fc.weight.copy_(torch.tensor(head.coef_))
    model.fc.bias.copy_(torch.tensor(head.intercept_))
    return model
