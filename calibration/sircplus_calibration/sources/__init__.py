"""Where a model comes from: checkpoints, timm, torchvision and ONNX files."""
