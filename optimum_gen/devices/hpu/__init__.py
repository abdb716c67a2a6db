"""Intel Gaudi. Only this package imports `habana_frameworks`."""

# transformers' names of the activations that the fused op for experts knows, and its own. Its GELU is the tanh form.
FUSED_ACTIVATIONS = {"silu": "silu", "relu": "relu", "gelu_pytorch_tanh": "gelu"}
