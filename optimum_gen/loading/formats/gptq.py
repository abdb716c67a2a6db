"""`quant_method` gptq: integers packed along the inputs, transposed, perhaps with shuffled groups."""

import torch
from torch import Tensor

from optimum_gen.loading.formats import packing
from optimum_gen.loading.formats.base import (
    FLOATS,
    Fields,
    Layer,
    LayerTensors,
    Role,
    Scheme,
    StoredFormat,
    StoredWeight,
)


class Gptq(StoredFormat):
    name = "GPTQ"

    def __init__(self, fields: Fields) -> None:
        fields.refuse("is_marlin_format", "rotation", "adapter")
        fields.choice("pack_dtype", ("int32",), "int32")
        self._zeros_lack_one = fields.choice("checkpoint_format", ("gptq", "gptq_v2"), "gptq", ["format"]) == "gptq"
        self._takes_head, self._usual = fields.flag("lm_head", False), _read_scheme(fields)
        self._exceptions = []  # the first pattern that matches counts; after "-:" it leaves layers out
        for key, changes in Fields(fields.get("dynamic", default={}), "dynamic").values.items():
            changed = Fields(
                {**fields.values, **Fields(changes or {}, f"dynamic[{key!r}]").values}, f"dynamic[{key!r}]"
            )
            pattern = fields.pattern(key[2:] if key.startswith(("+:", "-:")) else key)
            self._exceptions.append((pattern, None if key.startswith("-:") else _read_scheme(changed)))

    @property
    def schemes(self) -> list[Scheme]:
        return [_widened(each) for each in (self._usual, *(scheme for _, scheme in self._exceptions)) if each]

    def scheme(self, layer: Layer) -> Scheme | None:
        is_taken = layer.role in (Role.PROJECTION, Role.EXPERT) or (layer.role is Role.HEAD and self._takes_head)
        scheme = self._stored_scheme(layer)
        return _widened(scheme) if scheme and is_taken else None

    def holds(self, tensors: LayerTensors) -> bool:
        return "qweight" in tensors

    def open(self, tensors: LayerTensors) -> StoredWeight:
        scheme, (outputs, inputs) = self._stored_scheme(tensors.layer), tensors.shape
        if scheme is None:
            raise tensors.fault("qweight", "is quantized, but its config leaves it out")
        packed = tensors.take("qweight", packing.WORDS, (packing.words(inputs, scheme.bits), outputs))
        tensors.pass_over("scale_bf16_to_fp8")  # Neural Compressor's, for a second rounding that 4-bit runs do not make
        return StoredWeight(
            shape=tensors.shape,
            bits=max(scheme.bits, 4),
            codes=packing.codes_along_inputs(packed.T, scheme.bits),
            scales=tensors.take("scales", FLOATS, packing.grid(tensors, scheme)[::-1]).T,
            group=scheme.group or inputs,
            zeros=self._zeros(tensors, scheme),
            groups=packing.take_groups(tensors, "g_idx", scheme),
        )

    def _stored_scheme(self, layer: Layer) -> Scheme | None:
        matching = (scheme for pattern, scheme in self._exceptions if any(map(pattern.match, layer.spellings)))
        return next(matching, self._usual)

    def _zeros(self, tensors: LayerTensors, scheme: Scheme) -> Tensor | int:
        (outputs, groups), bits = packing.grid(tensors, scheme), scheme.bits
        packed = tensors.take("qzeros", packing.WORDS, (groups, packing.words(outputs, bits)))
        if self._zeros_lack_one:  # it was taken from whole words, so a zero of 0 borrowed from its neighbour
            packed = (packed.long() + 0xFFFFFFFF // (2**bits - 1)).to(torch.int32)
        zeros = packing.held(packing.unpack(packed, bits), bits)[:, :outputs].T
        if scheme.has_zeros:
            return zeros
        if (zeros != packing.middle(bits)).any():
            raise tensors.fault("qzeros", "is not that of a symmetric layer. Check sym and checkpoint_format")
        return packing.middle(bits)


def _read_scheme(fields: Fields) -> Scheme:
    group = fields.group("group_size", default=128)
    return Scheme(
        bits=fields.choice("bits", (2, 4, 8)),
        group=group,
        scale_size=2,
        has_zeros=not fields.flag("sym", False),
        is_reordered=fields.flag("desc_act", False) and group is not None,
    )


def _widened(scheme: Scheme) -> Scheme:
    return scheme._replace(bits=max(scheme.bits, 4))
