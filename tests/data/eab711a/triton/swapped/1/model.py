"""Serves the model in this folder with trt-converter's runtime."""

from converter.serving.triton_backend import TritonPythonModel  # noqa: F401
