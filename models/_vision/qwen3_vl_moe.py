"""Qwen3-VL's mixture of experts, which reads images as the dense model does."""

from . import qwen3_vl

FAMILY = qwen3_vl.FAMILY
