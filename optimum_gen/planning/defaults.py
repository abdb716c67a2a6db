"""Settles the options that the user left unset, once the checkpoint's config is known."""

import dataclasses

from optimum_gen.devices import names_cpu, names_gaudi
from optimum_gen.fp8.adapt import dtype_beside
from optimum_gen.fp8.config import QuantConfig
from optimum_gen.options import DTYPES, Options


def with_checkpoint_dtype(options: Options, stored: str, fp8: QuantConfig | None, is_loaded: bool = False) -> Options:
    """Run in `stored`, the checkpoint's dtype, or else in the nearest one that this run supports."""
    on_gaudi = names_gaudi(options.device)
    # A loaded model keeps the dtype that its owner gave it, wherever FP8 can work from that.
    fp8_decides = fp8 is not None and not is_loaded and (on_gaudi or "hp_dtype" in fp8.settings)
    if fp8 is not None and (fp8_decides or stored == "float16"):
        dtype = dtype_beside(fp8)
    elif stored == "float16" and on_gaudi:
        dtype = "bfloat16"  # Gaudi lacks some float16 kernels
    elif stored in DTYPES:
        dtype = stored
    else:  # float64, or a config that names its FP8 storage
        dtype = "float32" if stored == "float64" else "bfloat16"
    return dataclasses.replace(options, dtype=dtype)


def without_unusable_fast_path(options: Options, has_family: bool) -> Options:
    """Turn the fast path off where it cannot serve, unless the user asked for it."""
    if options.asks_for_graphs:
        return options
    on_gaudi = names_gaudi(options.device)
    # Only optimum-habana has static shapes for a model without a family.
    lacks_static_shapes = not has_family and not (on_gaudi and options.allow_optimum_habana)
    # The CPU kernels would copy into memory the weights that the user wants left on disk.
    stays_on_disk = options.disk_offload and names_cpu(options.device)
    if lacks_static_shapes or stays_on_disk:
        return dataclasses.replace(options, use_hpu_graphs=False)
    return options
