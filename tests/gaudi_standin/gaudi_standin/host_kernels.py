"""Adapters that make a CPU kernel behave as the card's. They are recorded with it, so they act on replay too.

The mixing of repeated targets in `index_copy_` is from vllm-gaudi's pull request 329. The `log1p` kernel is closed
(hpu_op.yaml), and the bridge's tests/cpp/hpu_ops/log1p.cpp does not aim at small inputs.
"""

import torch

from gaudi_standin.tensors import tensors_in

FLOAT8 = {torch.float8_e4m3fn, torch.float8_e5m2}
MOVES_BYTES = {"index_copy", "index_select", "index_fill", "masked_fill", "gather", "index", "_index_put_impl"}
PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm"}
_FILL_VALUE_POSITION = {"index_fill": 3, "masked_fill": 2}
_ROUNDING = 2**-6  # of the largest source
_JUNK = 77.0  # finite, as a mixture of finite values is
_INT32 = range(-(2**31), 2**31)

generator = torch.Generator()
_seed = 0


def manual_seed(seed):
    global _seed
    _seed = int(seed)
    generator.manual_seed((_seed + 0x6A09E667) % 2**64)  # a card's samples never match the CPU's


def initial_seed():
    return _seed


def _log1p(values, *, out):
    """Nothing vouches for the card's kernel near zero, so this is the least that it may be."""
    return torch.log(1 + values, out=out)


def _index_copy(target, dim, index, source, *, out=None):
    """A card mixes the sources of a repeated target. Where they differ, floats get junk and others the first."""
    target = target if out is None else out.resize_(target.shape).copy_(target)
    target.index_copy_(dim, index, source)
    if len(set(index.flatten().tolist())) == index.numel():
        return target
    rows, sources = target.movedim(dim, 0), source.movedim(dim, 0)
    # Padding repeats a token, whose copies differ by rounding alone. Any mixture of those is as good.
    rounding = _ROUNDING * sources.nan_to_num(0, 0, 0).abs().max().item() if target.is_floating_point() else 0
    differs = ~torch.isclose(rows[index], sources, rtol=0, atol=rounding, equal_nan=True)
    positions, *within = differs.nonzero().flip(0).unbind(1)  # the first source is written last
    rows[(index[positions], *within)] = _JUNK if target.is_floating_point() else sources[(positions, *within)]
    return target


# torch turns every form of these into the one with `out`.
LESS_EXACT = {"log1p": _log1p, "index_copy": _index_copy}


def through_bytes(kernel, name, dtype):
    """CPU torch cannot index into float8, but moving the bytes is the same thing."""

    def as_bytes(value):
        return value.view(torch.uint8) if isinstance(value, torch.Tensor) and value.dtype == dtype else value

    def call(*args, **kwargs):
        byte_args = [as_bytes(value) for value in args]
        if position := _FILL_VALUE_POSITION.get(name):
            byte_args[position] = as_bytes(torch.tensor(float(args[position])).to(dtype)).item()
        return kernel(*byte_args, **{key: as_bytes(value) for key, value in kwargs.items()}).view(dtype)

    return call


def is_worth_widening(args):
    """A CPU without bfloat16 units is 6 to 200 times slower in it, depending on the operands' layout."""
    operands = list(tensors_in(args))
    return all(each.dtype == torch.bfloat16 for each in operands) and any(each.numel() >= 2**14 for each in operands)


def through_float32(kernel):
    """A bfloat16 product sums in float32 and rounds once, so this is the same thing."""
    return lambda *args, **kwargs: kernel(
        *(None if each is None else each.float() for each in args), **kwargs
    ).bfloat16()


def asks_for_float32(args, kwargs):
    """A product of bfloat16 operands may keep its float32 sums, by an `out` of that dtype (vllm-gaudi's `flat_pa`)."""
    out = kwargs.get("out")
    return out is not None and out.dtype == torch.float32 and all(each.dtype == torch.bfloat16 for each in args)


def into_float32(kernel):
    return lambda *args, out: kernel(*(each.float() for each in args), out=out)


def refuse_beyond_int32(numbers, name):
    for number in numbers:
        if number not in _INT32:
            raise RuntimeError(f"{name}: {number} does not fit int32, which is how lazy mode holds int64")


def check_int32_range(result, name):
    for tensor in tensors_in(result):
        if tensor.dtype is torch.int64 and tensor.numel():
            refuse_beyond_int32([bound.item() for bound in tensor.aminmax()], name)


def within_int32(kernel, name):
    def call(*args, **kwargs):
        result = kernel(*args, **kwargs)
        check_int32_range(result, name)
        return result

    return call
