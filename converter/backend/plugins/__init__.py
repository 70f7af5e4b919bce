"""Operators as plugins of standard TensorRT."""

from .registry import kernel_plugin, register

__all__ = ["kernel_plugin", "register"]
