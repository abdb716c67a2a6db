"""`generator.model(input_ids, ...)`: one forward pass outside the engine, on a cache that the caller holds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimum_gen.decoder import Decoder
from optimum_gen.errors import InputError
from optimum_gen.layers.kv_cache import Pair
from optimum_gen.layers.step import build_step

DEFAULT_GROWTH = 64


class ModelOutput(NamedTuple):
    logits: Tensor  # [rows, tokens, vocabulary], float32
    past_key_values: list[Pair]
    moe_losses: list[Tensor] | None = None


@torch.no_grad()
def direct_call(
    decoder: Decoder,
    input_ids: Any,
    positions: Any = None,
    past_key_values: Sequence[Sequence[Tensor]] | None = None,
) -> ModelOutput:
    """Logits for `input_ids` [rows, tokens] at `positions` ([tokens] or [rows, tokens]; from 0 by default)."""
    device, options = decoder.device, decoder.device.options
    tokens = _checked("input_ids", input_ids, decoder.vocab_size)
    if tokens.dim() != 2:
        raise InputError(f"input_ids must have shape [rows, tokens]; got {list(tokens.shape)}.")
    if positions is None and past_key_values is not None:
        raise InputError("Pass positions with past_key_values: a static cache does not know how full it is.")
    positions = torch.arange(tokens.shape[1]) if positions is None else positions
    positions = _checked("positions", positions, options.max_length or decoder.architecture.context_length)
    if positions.shape not in (tokens.shape, tokens.shape[1:], (1, tokens.shape[1])):
        raise InputError(f"positions of shape {list(positions.shape)} do not fit input_ids {list(tokens.shape)}.")
    positions = positions.expand_as(tokens).contiguous()
    lengths = positions.amax(dim=1) + 1

    bucket = options.bucket_size if options.bucket_size > 0 else DEFAULT_GROWTH
    prefix = -(-int(lengths.max()) // bucket) * bucket
    cache = decoder.new_cache(len(tokens), max(prefix, options.max_length or 0))
    cache = cache.allocate() if past_key_values is None else cache.take_over(past_key_values)
    positions = positions.to(device.torch_device)
    step = build_step(
        tokens.to(device.torch_device),
        positions,
        grid=cache.grid,
        prefix=prefix,
        dtype=device.dtype,
        lengths=lengths.to(device.torch_device),
        write_positions=positions,
    )
    logits = decoder(step, cache.buffers, compiled=False)
    device.flush()
    return ModelOutput(logits.view(*tokens.shape, -1), cache.pairs)


def _checked(name: str, values: Any, limit: int) -> Tensor:
    try:
        tensor = torch.as_tensor(values).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a tensor of whole numbers, or lists of one length.") from error
    if tensor.numel() == 0 or tensor.is_floating_point() or tensor.min() < 0 or tensor.max() >= limit:
        raise InputError(f"{name} must hold whole numbers from 0 to {limit - 1}, and at least one.")
    return tensor.long()
