"""What the "Ready" line says of a run: the settings that were chosen for it, which an operator cannot see elsewhere."""

from optimum_gen.engine.interface import Stats
from optimum_gen.startup.state import Startup


def describe_run(startup: Startup, stats: Stats) -> str:
    """Such as `on hpu (GAUDI2), dtype bfloat16, path lazy with HPU graphs, batch size 64, context 8192 tokens, ...`."""
    parts = [startup.beside_model(_describe_copy), f"batch size {stats.rows}"]
    if startup.deployment:
        parts[-1] += f" over {len(startup.deployment.fleet.replicas)} replicas"
    parts.append(f"context {startup.processor.max_length} tokens")
    cache = startup.beside_model(_describe_cache)
    return ", ".join([*parts, f"{cache} in each replica" if startup.deployment else cache])


def _describe_copy(startup: Startup) -> str:
    device, options = startup.device.describe(), startup.options
    ranks = f" x {startup.group.size} ranks" if startup.group.size > 1 else ""
    path = "C++ kernels" if device["mode"] == "tuned" else device["mode"].replace(", ", " with ")
    quantized = "FP8" if startup.config.fp8_mode == "quantize" else options.quantize
    dtype = f"{options.precision} with {quantized} weights" if quantized else options.precision
    return f"on {startup.device.name} ({device['device']}){ranks}, dtype {dtype}, path {path}"


def _describe_cache(startup: Startup) -> str:
    pool, options = startup.config.pool, startup.options
    if pool is None or options.page_size is None:
        return "no KV cache pool"
    # Unless its size was given, a pool is no larger than the batch can fill.
    whole_sequence = -(-startup.config.max_length // options.page_size) * options.page_size
    tokens = pool.tokens if options.cache_tokens else min(pool.tokens, options.batch_size * whole_sequence)
    return f"KV cache pool {tokens} tokens in pages of {options.page_size}"
