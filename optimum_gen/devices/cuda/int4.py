"""4-bit integer weights on torch's own kernel, which takes bfloat16 and keeps the codes in tiles."""

import functools
import logging

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optimum_gen.devices.cuda.matrices import fused
from optimum_gen.devices.quantized import WIDENED_ON_CARD, QuantizedWeight

logger = logging.getLogger(__name__)

GROUPS = (32, 64, 128, 256)  # that the kernel takes
TILE_ROWS, TILE_COLUMNS = 8, 128
MIDDLE = 8  # the kernel's weight is (code - MIDDLE) * scale + offset
MOST_ROWS = 24  # beyond this many, it is slower than widening the weight


def fits_kernel(weight: QuantizedWeight, dtype: torch.dtype) -> bool:
    outputs, inputs = weight.shape
    is_plain_int4 = weight.bits == 4 and weight.table is None and weight.rows == 1 and weight.group in GROUPS
    has_whole_tiles = outputs % TILE_ROWS == 0 and inputs % max(TILE_COLUMNS, weight.group) == 0
    return dtype == torch.bfloat16 and is_plain_int4 and has_whole_tiles and has_known_tiles(weight.codes.device)


@functools.cache
def has_known_tiles(device: torch.device) -> bool:
    """Whether this GPU has the kernel, with tiles that `untiled` reads rightly. torch does not promise their layout."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    random = torch.Generator().manual_seed(0)
    codes = torch.randint(256, (2 * TILE_ROWS, TILE_COLUMNS), dtype=torch.uint8, generator=random).to(device)
    expected = QuantizedWeight(codes=codes, scales=torch.ones(len(codes), 1, device=device), group=2 * TILE_COLUMNS)
    if torch.equal(untiled(tiled(codes)).float(), expected.dequantize(torch.float32)):
        return True
    logger.warning("This torch lays out 4-bit weights in an unknown way, so they take a slower path.")
    return False


def tiled(codes: Tensor) -> Tensor:
    """torch wants a byte's first code in its high half."""
    return torch._convert_weight_to_int4pack((codes << 4) | (codes >> 4), TILE_COLUMNS // 16)


def untiled(tiles: Tensor) -> Tensor:
    """The codes [O, I] in int8. `tiles` is [O / 8, I / 128, 32 threads, 4 words], and four threads share a row."""
    bands, steps = tiles.shape[:2]
    codes = (tiles[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32, device=tiles.device)) & 15
    # Its column is step * 128 + word * 32 + eighth * 8 + thread * 2 + odd.
    by_axis = codes.view(bands, steps, TILE_ROWS, 4, 4, 2, 4)  # band, step, row, thread, word, odd, eighth
    return by_axis.permute(0, 2, 1, 4, 6, 3, 5).reshape(bands * TILE_ROWS, -1).to(torch.int8)


def _widened(tiles: Tensor, terms: Tensor) -> Tensor:
    scales, offsets = terms.float().transpose(0, 1).split(1, dim=-1)
    codes = untiled(tiles).unflatten(1, (len(terms), -1))
    return ((codes - MIDDLE) * scales + offsets).flatten(1).to(terms.dtype)


class Int4Linear(nn.Module):
    tiles: Tensor
    terms: Tensor  # [groups, O, (scale, offset)]
    order: Tensor | None

    def __init__(self, weight: QuantizedWeight, bias: nn.Parameter | None) -> None:
        super().__init__()
        (self.out_features, self.in_features), self.group, self.bias = weight.shape, weight.group, bias
        scales = weight.scales.float()
        terms = torch.stack((scales, (MIDDLE - weight.zeros) * scales), dim=-1).transpose(0, 1)
        self.register_buffer("tiles", tiled(weight.codes))
        self.register_buffer("terms", terms.bfloat16().contiguous())
        self.register_buffer("order", weight.order)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.order is not None:
            hidden = hidden.index_select(-1, self.order)
        rows = hidden.flatten(0, -2)
        if len(rows) <= MOST_ROWS:
            output = torch._weight_int4pack_mm(rows.contiguous(), self.tiles, self.group, self.terms)
        else:
            output = self._multiply_widened(rows)
        output = output.view(*hidden.shape[:-1], -1)
        return output if self.bias is None else output + self.bias

    def _multiply_widened(self, rows: Tensor) -> Tensor:
        bands = max(WIDENED_ON_CARD // (TILE_ROWS * self.in_features), 1)
        widen = fused(_widened, (self.out_features, self.in_features))
        parts = zip(self.tiles.split(bands), self.terms.split(bands * TILE_ROWS, dim=1), strict=True)
        outputs = [F.linear(rows, widen(tiles, terms)) for tiles, terms in parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
