"""Runs sample text through a model on the CPU, holding one linear layer's weight at a time."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optimum_gen.devices.cpu.device import CpuDevice
from optimum_gen.loading.build import load_decoder
from optimum_gen.loading.checkpoint import Checkpoint
from optimum_gen.loading.source import Source
from optimum_gen.loading.waiting import Waiting
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group


class _ReachedHeadError(Exception):
    """Ends the pass, whose logits nobody needs."""


def visit_layers(
    source: Source, checkpoint: Checkpoint, rows: Sequence[Sequence[int]], visit: Callable[[str, Tensor], None]
) -> None:
    """Call `visit` with each linear layer's path and its float32 inputs, [..., I], in the order that they run.

    All rows pass as one batch, so a layer sees all of its inputs at once. An expert that no token chooses is left out.
    """
    assert source.family is not None
    device = CpuDevice(Options(device="cpu", dtype="float32", use_hpu_graphs=False))
    waiting: dict[str, Waiting] = {}
    decoder = load_decoder(source.config, source.family, source.architecture, checkpoint, device, Group(), waiting)

    def enter(path: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if module is decoder.model.get_output_embeddings():
            raise _ReachedHeadError
        visit(path, inputs[0])
        waiting[path].load(device)

    def leave(layer: Waiting, *_: Any) -> None:
        layer.put(torch.empty_like(layer.linear.get_parameter("weight"), device="meta"))

    for path, layer in waiting.items():
        layer.linear.register_forward_pre_hook(partial(enter, path))
        layer.linear.register_forward_hook(partial(leave, layer))
    with suppress(_ReachedHeadError):
        decoder.model(rows)
