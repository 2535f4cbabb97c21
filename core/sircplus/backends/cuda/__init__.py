"""An NVIDIA GPU, through ONNX Runtime's CUDA provider."""
