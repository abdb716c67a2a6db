"""Qwen3.5's mixture of experts, which reads images as the dense model does."""

from . import qwen3_5

FAMILY = qwen3_5.FAMILY
