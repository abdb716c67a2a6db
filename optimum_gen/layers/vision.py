"""What vision encoders share: cutting an image into patches, and attention among those at static shapes."""

import torch
from torch import Tensor

from optimum_gen.devices.kernels import Kernels, rotate_heads
from optimum_gen.layers.step import masked_value

QUERY_BLOCK = 1024  # patches that attend at once, so that no mask grows with the square of a large image

Tables = dict[str, Tensor]  # an encoder's inputs by name, each with a row for every patch


def patches_of(pixels: Tensor, size: int, merge: int = 1) -> Tensor:
    """[pieces, patches, features] from [pieces, channels, height, width]. Patches that will merge are neighbours."""
    pieces, channels, height, width = pixels.shape
    rows, columns = height // (size * merge), width // (size * merge)
    whole = pixels[:, :, : rows * merge * size, : columns * merge * size]
    cut = whole.reshape(pieces, channels, rows, merge, size, columns, merge, size)
    return cut.permute(0, 2, 5, 3, 6, 1, 4, 7).reshape(pieces, -1, channels * size * size)


def patch_places(rows: int, columns: int, merge: int) -> tuple[Tensor, Tensor]:
    """Each patch's row and column, in the order of `patches_of`, for an image of `rows` by `columns` tokens."""
    grids = torch.meshgrid(torch.arange(rows * merge), torch.arange(columns * merge), indexing="ij")
    row, column = (grid.reshape(rows, merge, columns, merge).transpose(1, 2).flatten() for grid in grids)
    return row, column


def rotary_tables(row_angles: Tensor, column_angles: Tensor) -> Tables:
    """The cos and sin of a rotary embedding that turns half of its pairs by the row, and half by the column."""
    angles = torch.cat((row_angles, column_angles), dim=-1).repeat(1, 2)[:, None]
    return {"cos": angles.cos(), "sin": angles.sin()}


class PatchAttention:
    """Two-way attention among one piece's patches. Padding is hidden from them.

    With a `window`, a patch sees only those with its own number in `inputs["windows"]`: at most so many neighbours.
    """

    def __init__(self, kernels: Kernels, inputs: Tables, heads: int, window: int | None = None) -> None:
        self._kernels, self._heads = kernels, heads
        self._rotation = (inputs["cos"], inputs["sin"]) if "cos" in inputs else None
        self._blocks: list[tuple[slice, slice, Tensor]] = []
        count, dtype = len(inputs["patches"]), inputs["patches"].dtype
        for start in range(0, count, QUERY_BLOCK):
            queries = slice(start, min(start + QUERY_BLOCK, count))
            if window is None:
                keys, is_hidden = slice(0, count), inputs["is_real"][None] == 0
            else:
                keys = slice(max(start - window, 0), queries.stop + window)
                is_hidden = inputs["windows"][queries, None] != inputs["windows"][keys]
            mask = is_hidden.to(dtype) * masked_value(dtype)
            self._blocks.append((queries, keys, mask.expand(1, 1, queries.stop - start, -1)))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The projections and the result are [patches, heads * D]."""
        query, key, value = (each.reshape(len(each), self._heads, -1) for each in (query, key, value))
        if self._rotation is not None:
            query, key = (rotate_heads(each.float(), *self._rotation, False).to(value.dtype) for each in (query, key))
        query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
        scale = query.shape[-1] ** -0.5
        mixed = [
            self._kernels.attention(query[:, :, own], key[:, :, seen], value[:, :, seen], mask, scale, "None", False)
            for own, seen, mask in self._blocks
        ]
        return torch.cat([block[0].transpose(0, 1) for block in mixed]).flatten(1)
