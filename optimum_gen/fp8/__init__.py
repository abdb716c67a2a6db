"""FP8 through Intel Neural Compressor."""
