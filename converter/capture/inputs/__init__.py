"""From what users give as `input_shape` to named tensors with ranges and examples."""
