"""4-bit integer weights on torch's own kernel, which takes bfloat16 and keeps the codes in tiles."""

import functools
import logging

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optimum_gen.devices.cuda.matrices import fused
from optimum_gen.devices.quantized import WIDENED_ON_CARD, QuantizedWeight, unpack_nibbles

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
    """Whether this GPU has the kernel, with the layout that `_tile_codes` expects. torch promises none."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    random = torch.Generator().manual_seed(0)
    codes = torch.randint(256, (2 * TILE_ROWS, TILE_COLUMNS), dtype=torch.uint8, generator=random).to(device)
    if torch.equal(_tile_codes(tiled(codes).view(torch.uint8)).flatten(1), _in_tile_order(unpack_nibbles(codes))):
        return True
    logger.warning("This torch lays out 4-bit weights in an unknown way, so they take a slower path.")
    return False


def tiled(codes: Tensor) -> Tensor:
    """torch wants a byte's first code in its high half."""
    return torch._convert_weight_to_int4pack((codes << 4) | (codes >> 4), TILE_COLUMNS // 16)


def _tile_codes(tiles: Tensor) -> Tensor:
    """The codes as [O, I / 128, thread, word, nibble], from the bytes of `tiles`.

    torch keeps [O / 8, I / 128, 8 rows, 4 threads, 4 words], with 8 codes in a word.
    """
    bands, steps = tiles.shape[:2]
    by_row = tiles.view(bands, steps, TILE_ROWS, -1).transpose(1, 2)
    return unpack_nibbles(by_row).reshape(bands * TILE_ROWS, steps, 4, 4, 8)


def _in_tile_order(rows: Tensor) -> Tensor:
    """`rows` with its columns in the order of `_tile_codes`. Moving the inputs costs less than moving the weights."""
    by_axis = rows.reshape(len(rows), -1, 4, 4, 4, 2)  # column = step * 128 + word * 32 + eighth * 8 + thread * 2 + odd
    return by_axis.permute(0, 1, 4, 2, 5, 3).flatten(1)  # nibble = odd * 4 + eighth


def _widened(tiles: Tensor, terms: Tensor) -> Tensor:
    codes = _tile_codes(tiles).float()
    outputs, steps, _, words, _ = codes.shape
    by_word = terms.float().transpose(0, 1)[:, :, None].expand(-1, -1, steps * words // len(terms), -1)
    scales, offsets = by_word.reshape(outputs, steps, 1, words, 2).split(1, dim=-1)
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
        parts = zip(self.tiles.view(torch.uint8).split(bands), self.terms.split(bands * TILE_ROWS, dim=1), strict=True)
        rows = _in_tile_order(rows)
        outputs = [F.linear(rows, widen(tiles, terms)) for tiles, terms in parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
