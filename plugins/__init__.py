"""TensorRT rules for operators that live outside PyTorch itself."""
