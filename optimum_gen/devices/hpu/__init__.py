"""Intel Gaudi. Only this package imports `habana_frameworks`."""

FUSED_ACTIVATIONS = ("silu", "gelu", "relu")  # those that the fused op for experts knows
