"""`generator.model(input_ids, ...)`: one forward pass outside the engine, on a cache that the caller holds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimum_gen.cache.pool import Pair
from optimum_gen.cache.states import idle_move
from optimum_gen.errors import InputError
from optimum_gen.layers.backends import Layout, SlotAttention
from optimum_gen.layers.step import StateRows, Step
from optimum_gen.model.decoder import Decoder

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
    *,
    attention_mask: Any = None,
    output_moe_losses: bool = False,
) -> ModelOutput:
    """Logits for `input_ids` [rows, tokens] at `positions` ([tokens] or [rows, tokens]; from 0 by default).

    `attention_mask` has the shape of `input_ids`, and is 0 on padding, which goes on the right.
    Recurrent layers start afresh at position 0, and otherwise go on from the last token that they were given.
    """
    device, options, where = decoder.device, decoder.device.options, decoder.device.torch_device
    tokens = _checked("input_ids", input_ids, decoder.vocab_size)
    if tokens.dim() != 2:
        raise InputError(f"input_ids must have shape [rows, tokens]; got {list(tokens.shape)}.")
    if positions is None and past_key_values is not None:
        raise InputError("Pass positions with past_key_values: a static cache does not know how full it is.")
    positions = _positions(positions, tokens, options.max_length or decoder.architecture.context_length)
    is_real = _real_tokens(attention_mask, tokens)
    lengths = (positions * is_real).amax(dim=1) + 1

    bucket = options.bucket_size if options.bucket_size > 0 else DEFAULT_GROWTH
    needed = lengths + ~is_real[:, -1]  # padding is written to a scratch position past its row's last token
    context_len = -(-int(needed.max()) // bucket) * bucket
    cache = decoder.new_cache(len(tokens), max(context_len, options.max_length or 0))
    cache = cache.allocate() if past_key_values is None else cache.take_over(past_key_values)
    capacity = cache.grid.page_size
    writes = torch.where(is_real, positions, capacity - 1).to(where)
    step_positions = torch.where(is_real, positions, lengths[:, None] - 1).to(where)
    layout = Layout(cache.grid, tokens.shape[1], context_len, capacity, decodes=False, dtype=device.dtype)
    attention, mask = SlotAttention.prepare({"writes": writes}, step_positions, layout)
    step = Step(tokens.to(where), step_positions, lengths.to(where), attention, mask, None, cache.grid)
    if output_moe_losses:
        step = step._replace(router_log=[])
    if decoder.architecture.is_recurrent:
        rows = torch.arange(len(tokens))
        reads = torch.where(positions[:, 0] == 0, idle_move(cache.states).source, rows)
        step = step._replace(states=StateRows(reads.to(where), rows.to(where)))
    logits = decoder(step, cache.buffers, compiled=False)
    losses = _moe_losses(decoder, step) if output_moe_losses else None
    device.flush()
    return ModelOutput(logits.view(*tokens.shape, -1), cache.pairs, losses)


def _moe_losses(decoder: Decoder, step: Step) -> list[Tensor]:
    losses = [torch.zeros((), dtype=torch.float32, device=step.tokens.device) for _ in decoder.layers]
    if mixture := decoder.architecture.mixture:
        for layer, loss in zip(sorted(mixture.layers), step.router_log or [], strict=True):
            losses[layer] = loss
    return losses


def _positions(values: Any, tokens: Tensor, limit: int) -> Tensor:
    positions = _checked("positions", torch.arange(tokens.shape[1]) if values is None else values, limit)
    if positions.shape not in (tokens.shape, tokens.shape[1:], (1, tokens.shape[1])):
        raise InputError(f"positions of shape {list(positions.shape)} do not fit input_ids {list(tokens.shape)}.")
    return positions.expand_as(tokens)


def _real_tokens(attention_mask: Any, tokens: Tensor) -> Tensor:
    mask = torch.ones_like(tokens) if attention_mask is None else _checked("attention_mask", attention_mask, 2)
    if mask.shape != tokens.shape:
        raise InputError(f"attention_mask must have the shape of input_ids, {list(tokens.shape)}.")
    if not mask[:, 0].all() or (mask.diff() > 0).any():
        raise InputError("Each row of attention_mask must start with 1 and have its zeros last: pad on the right.")
    return mask.bool()


def _checked(name: str, values: Any, limit: int) -> Tensor:
    try:
        tensor = torch.as_tensor(values).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a tensor of whole numbers, or lists of one length.") from error
    if tensor.numel() == 0 or tensor.is_floating_point() or tensor.min() < 0 or tensor.max() >= limit:
        raise InputError(f"{name} must hold whole numbers from 0 to {limit - 1}, and at least one.")
    return tensor.long()
