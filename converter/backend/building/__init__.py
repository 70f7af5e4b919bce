"""From a lowered network to an engine: TensorRT's builder, its settings, and the cache."""
