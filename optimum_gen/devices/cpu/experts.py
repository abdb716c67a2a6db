"""Experts on the tuned CPU path: the tokens are sorted by expert, and each chosen expert reads its run of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Takes a linear layer, the addresses of float32 input and output rows, and their count.
Project = Callable[[Any, int, int, int], None]


def mix_sorted(project: Project, block: Any, hidden: Tensor, routing: Tensor, weights: Tensor) -> Tensor:
    """`Kernels.experts` with a dozen torch calls in all. A call per expert would cost as much as its arithmetic."""
    choices = routing.flatten()
    counts = torch.bincount(choices, minlength=block.num_experts).tolist()
    runs, total = [], 0
    for index in block.experts_range:
        if counts[index]:
            runs.append((block.experts[index], total, counts[index]))
            total += counts[index]
    if not runs:
        return torch.zeros_like(hidden)
    order = choices.argsort(stable=True).narrow(0, sum(counts[: block.experts_min]), total)
    tokens = order // routing.shape[1]

    def through(name: str, rows: Tensor) -> Tensor:
        output = torch.empty(total, getattr(runs[0][0], name).out_features, dtype=torch.float32)
        source, source_stride = rows.data_ptr(), rows.shape[1] * rows.element_size()
        target, target_stride = output.data_ptr(), output.shape[1] * output.element_size()
        for expert, start, count in runs:
            project(getattr(expert, name), source + start * source_stride, target + start * target_stride, count)
        return output

    rows = hidden.float().index_select(0, tokens)
    results = through("w2", runs[0][0].act_fn(through("w1", rows)).mul_(through("w3", rows)))
    return torch.zeros_like(hidden).index_add_(0, tokens, results.mul_(weights.flatten()[order, None]))
