"""Seed-OSS: Llama with biases on q, k and v."""

from dataclasses import replace

from . import llama

NEEDS_TRANSFORMERS = "4.56"

FAMILY = replace(llama.FAMILY, variants={"default": {"head_dim": 12, "rope_theta": 1e7}})
