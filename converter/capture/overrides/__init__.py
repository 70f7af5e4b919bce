"""What is traced in place of torch functions that fix a dynamic size, or that the tracer cannot follow."""
