"""The CPU: plain torch, or the tuned path of compiled kernels and replayed steps."""
