"""TensorRT's builder, from a network to an `Engine`. It needs no torch, so that it also runs on a target."""
