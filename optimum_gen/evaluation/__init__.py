"""The lm-eval adapter."""
