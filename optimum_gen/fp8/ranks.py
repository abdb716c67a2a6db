"""Collects the ranks' measurements, so that only rank 0 needs the files."""

import json
import zlib
from typing import TypeVar

import torch

from optimum_gen.devices.base import Device
from optimum_gen.parallel.group import Group

T = TypeVar("T")


def gather(group: Group, device: Device, value: T) -> list[T]:
    """Each rank's `value`, which must be fit for JSON. Its bytes travel as a sum of zero-padded rows."""
    if group.size == 1:
        return [value]

    def rows(own: list[int], width: int) -> list[list[int]]:
        table = torch.zeros(group.size, width)
        table[group.rank, : len(own)] = torch.tensor(own)
        table = table.to(device.torch_device)
        group.all_reduce(table)
        return table.cpu().int().tolist()

    data = zlib.compress(json.dumps(value).encode())
    longest = max(length for [length] in rows([len(data)], 1))
    return [json.loads(zlib.decompress(bytes(row))) for row in rows(list(data), longest)]
