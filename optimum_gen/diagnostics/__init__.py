"""Compares this product with plain transformers: --verify on real prompts, and `check` on tiny models."""
