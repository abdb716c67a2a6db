"""Layers that keep a state of fixed size for each sequence: the gated delta net, and Mamba-2.

Both convolve a projection, run `scan` over it and apply a gated norm. A family projects before and after.
Its module has transformers' children: `conv1d`, `norm`, `A_log` and `dt_bias`, and in Mamba-2 `D`.
"""

import math
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optimum_gen.cache.pool import Pair
from optimum_gen.cache.specs import RecurrentShard
from optimum_gen.cache.states import SPARE_STATES
from optimum_gen.devices.kernels import Kernels
from optimum_gen.layers.row_parallel import SumRanks
from optimum_gen.layers.scan import Terms, scan
from optimum_gen.layers.step import Step, real_tokens
from optimum_gen.parallel.group import Group
from optimum_gen.parallel.plan import OUTPUT_AXIS, Shard, Split

UNIT_LENGTH_EPS = 1e-6


class Features(Enum):
    """What a stretch of a recurrent layer's weight belongs to."""

    KEYS = auto()  # or queries: some for each group
    VALUES = auto()  # or their gates: some for each head
    HEADS = auto()  # one for each head


KEYS, VALUES, HEADS = Features


def by_features(*parts: Features, axis: int = OUTPUT_AXIS, by_group: bool = False) -> Split:
    """Cuts `parts`, which are kept one after another, even if they are stored `by_group`: all parts of each in turn."""

    def runs(shard: Shard, size: int) -> list[range]:
        assert isinstance(shard, RecurrentShard)
        stretches = shard.kv_heads if by_group else 1
        kept, offset = [], 0
        for part in parts:
            total, own = (shard.kv_heads, shard.own_kv_heads) if part is KEYS else (shard.heads, shard.own_heads)
            unit, count = {KEYS: shard.head_dim, VALUES: shard.value_dim, HEADS: 1}[part], total // stretches
            for stretch in range(own.start // count, (own.stop - 1) // count + 1):
                first, last = max(own.start - stretch * count, 0), min(own.stop - stretch * count, count)
                start = offset + stretch * (size // stretches)
                kept.append(range(start + first * unit, start + last * unit))
            offset += count * unit
        return kept

    return Split(axis, runs)


def equip(mixer: Any, kernels: Kernels, shard: RecurrentShard, group: Group) -> None:
    """Give a family's recurrent module what the functions below need."""
    mixer.kernels, mixer.sum_ranks = kernels, SumRanks(group)
    mixer.own_heads, mixer.own_groups = len(shard.own_heads), len(shard.own_kv_heads)
    mixer.key_channels, _, mixer.value_channels = shard.channels
    mixer.conv_channels = sum(shard.channels)
    mixer.group_width = shard.heads // shard.kv_heads * shard.value_dim
    # Where ranks outnumber the groups: how many groups lie before this rank's, and how many behind it.
    first, is_cut = shard.own_kv_heads.start, shard.ranks > shard.kv_heads
    mixer.other_groups = (first, shard.kv_heads - first - 1) if is_cut else None
    for child in mixer.children():  # an error in the tiny projections to rates and decays adds up
        if isinstance(child, nn.Linear) and child.out_features <= 2 * shard.heads:
            vars(child)["stays_unquantized"] = True


def delta_net(mixer: Any, qkv: Tensor, gate: Tensor, rate: Tensor, decay: Tensor, step: Step, pair: Pair) -> Tensor:
    """From the projections [R, T, features]: all queries, keys and values; z; b; and a."""
    sizes = (mixer.key_channels, mixer.key_channels, mixer.value_channels)
    query, key, value = _convolve(mixer, qkv, step, pair).split(sizes, dim=2)
    query, key = _unit_length(mixer, query), _unit_length(mixer, key)
    log_decay = -mixer.A_log.float().exp() * F.softplus(decay.float() + mixer.dt_bias.float())
    parts = (query * query.shape[3] ** -0.5, key, value, rate.float().sigmoid(), log_decay)
    mixed = _recur(mixer, parts, step, pair, corrects=True).to(gate.dtype)
    normed = mixer.kernels.rms_norm(mixed, mixer.norm.weight, mixer.layer_norm_epsilon).flatten(2)
    return _repeat_last(normed.float() * mixer.kernels.silu(gate.float()), step).to(gate.dtype)


def mamba2(mixer: Any, projected: Tensor, step: Step, pair: Pair) -> Tensor:
    """From the projection [R, T, features] to z, x, B, C and dt."""
    gate, xbc, delta = projected.split((mixer.value_channels, mixer.conv_channels, mixer.own_heads), dim=2)
    sizes = (mixer.value_channels, mixer.key_channels, mixer.key_channels)
    value, key, query = _convolve(mixer, xbc, step, pair).split(sizes, dim=2)
    delta = F.softplus(delta.float() + mixer.dt_bias.float())
    # The limit applies to every token, although transformers 5 leaves it out of its cached steps.
    if mixer.time_step_limit not in (None, (0.0, math.inf)):
        delta = delta.clamp(*mixer.time_step_limit)
    mixed = _recur(mixer, (query, key, value, delta, -mixer.A_log.float().exp() * delta), step, pair, corrects=False)
    mixed = mixed + _in_parts(value, mixer.own_heads) * mixer.D.float()[:, None]
    gated = _repeat_last(mixed.flatten(2) * mixer.kernels.silu(gate.float()), step)
    return mixer.norm.weight * _norm_groups(mixer, _in_parts(gated, mixer.own_groups)).flatten(2).to(gate.dtype)


def _convolve(mixer: Any, inputs: Tensor, step: Step, pair: Pair) -> Tensor:
    """In float32. It keeps each row's last real inputs for the next step."""
    assert step.states is not None
    (rows, query_len, channels), weight, bias = inputs.shape, mixer.conv1d.weight.float()[:, 0], mixer.conv1d.bias
    window = torch.cat((step.states.before[0].view(rows, -1, channels), inputs.float()), dim=1)
    if query_len == 1:
        kept = window[:, 1:]
    else:
        first = torch.arange(rows, device=inputs.device) * window.shape[1] + real_tokens(step).sum(1)
        last_real = first[:, None] + torch.arange(weight.shape[1] - 1, device=inputs.device)
        kept = window.flatten(0, 1).index_select(0, last_real.flatten())
    pair[0].index_copy_(0, step.states.writes, kept.reshape(rows, -1))
    return mixer.kernels.convolve(window, weight, None if bias is None else bias.float())


def _recur(mixer: Any, parts: tuple[Tensor, ...], step: Step, pair: Pair, corrects: bool) -> Tensor:
    """`parts` are those of `Terms`, each [R, T, ...]. Returns [R, T, heads, V]."""
    assert step.states is not None
    states, buffer = step.states, pair[1]
    query_len = step.tokens.shape[1]
    if query_len > 1:  # one token is real, or else its row is idle and its state goes nowhere
        query, key, value, rate, log_decay = parts
        is_real = real_tokens(step).float()[:, :, None]
        parts = (query, key, value, rate * is_real, log_decay * is_real)
    if states.owners is not None:
        return _advance_in_place(mixer, parts, buffer, states.owners, states.writes, corrects)

    if mixer.kernels.advance_states is not None:
        return mixer.kernels.advance_states(buffer, states.reads, states.writes, _in_heads(mixer, parts), corrects)
    terms = _by_head(mixer, parts)
    mixed, after = scan(terms, _matrices(states.before[1], terms), corrects)
    buffer.index_copy_(0, states.writes, after.reshape(len(states.writes), -1))
    return _by_token(mixer, mixed)


def _advance_in_place(
    mixer: Any, parts: tuple[Tensor, ...], buffer: Tensor, owners: Tensor, rows: Tensor, corrects: bool
) -> Tensor:
    """One token for the whole buffer. The small terms move to the states, and those without an owner get zeros."""
    spread = tuple(torch.cat((part, torch.zeros_like(part[:1]))).index_select(0, owners) for part in parts)
    terms = _by_head(mixer, spread)
    mixed, after = scan(terms, _matrices(buffer, terms), corrects)
    buffer.copy_(after.reshape(buffer.shape))
    zero_row = len(buffer) - SPARE_STATES  # for idle rows, since the one that they write to may hold NaN
    return _by_token(mixer, mixed).index_select(0, rows.clamp(max=zero_row))


def _by_head(mixer: Any, parts: tuple[Tensor, ...]) -> Terms:
    """The terms of every head of every row. A group's heads each get its query and its key."""
    heads, (rows, query_len) = mixer.own_heads, parts[0].shape[:2]
    terms = []
    for part in _in_heads(mixer, parts):
        own = part.transpose(1, 2)[:, :, None]
        terms.append(own.expand(-1, -1, heads // part.shape[2], -1, -1).reshape(rows * heads, query_len, -1))
    return Terms(*terms)


def _in_heads(mixer: Any, parts: tuple[Tensor, ...]) -> list[Tensor]:
    """Queries and keys as [R, T, groups, K], and the other terms as [R, T, heads, ...]."""
    heads, groups = mixer.own_heads, mixer.own_groups
    return [_in_parts(part, count) for part, count in zip(parts, (groups, groups, heads, heads, heads), strict=True)]


def _by_token(mixer: Any, mixed: Tensor) -> Tensor:
    """[R, T, heads, V], from [R * heads, T, V]."""
    return mixed.reshape(-1, mixer.own_heads, *mixed.shape[1:]).transpose(1, 2)


def _matrices(states: Tensor, terms: Terms) -> Tensor:
    return states.view(len(terms.keys), terms.keys.shape[2], -1)


def _repeat_last(outputs: Tensor, step: Step) -> Tensor:
    """Padding gets its row's last real output, as it does from attention, so FP8 measurement sees only real values."""
    rows, query_len = step.tokens.shape
    if query_len == 1:
        return outputs
    last = (real_tokens(step).cumsum(1) - 1).clamp(min=0) + torch.arange(rows, device=outputs.device)[
        :, None
    ] * query_len
    return outputs.flatten(0, 1).index_select(0, last.flatten()).view(outputs.shape)


def _in_parts(tensor: Tensor, count: int) -> Tensor:
    return tensor.reshape(*tensor.shape[:2], count, -1)


def _unit_length(mixer: Any, features: Tensor) -> Tensor:
    groups = _in_parts(features, mixer.own_groups)
    if torch.compiler.is_compiling():  # Gaudi's compiler is reported to get the plain form below wrong
        size = groups.shape[-1]
        return mixer.kernels.rms_norm(groups, groups.new_full((size,), size**-0.5), UNIT_LENGTH_EPS / size)
    return groups * torch.rsqrt((groups * groups).sum(-1, keepdim=True) + UNIT_LENGTH_EPS)


def _norm_groups(mixer: Any, groups: Tensor) -> Tensor:
    squares = (groups * groups).sum(-1)
    if mixer.other_groups is not None:
        first = mixer.other_groups[0]
        squares = mixer.sum_ranks(F.pad(squares, mixer.other_groups))[:, :, first : first + 1]
    return groups * torch.rsqrt(squares / mixer.group_width + mixer.layer_norm_epsilon)[..., None]
