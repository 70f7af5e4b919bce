"""What stands between the user's model and PyTorch's tracer while the model runs."""
