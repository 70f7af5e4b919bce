"""Operators that usually need a C++ plugin, written on `converter`'s public interface alone.

`trt_plugins.vision` covers torchvision's, and is loaded through an entry point. `trt_plugins.correlation`
is a kernel plugin for standard TensorRT.
"""
