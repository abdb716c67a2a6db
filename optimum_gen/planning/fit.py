"""Warns, before the weights load, of a run that cannot fit in the device's memory."""

import logging
from typing import NamedTuple

from optimum_gen.devices.base import Device
from optimum_gen.engine.shapes import SHORTEST_QUERY, Shapes, SlotShapes
from optimum_gen.engine.warm_up import Workload
from optimum_gen.fp8.runs import Run
from optimum_gen.loading.assistant import Assistant
from optimum_gen.loading.formats import weight_format
from optimum_gen.loading.source import Source
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.planning.drafts import shapes_of, with_drafts
from optimum_gen.planning.footprint import Footprint, Layout
from optimum_gen.planning.graphs import Program, list_programs
from optimum_gen.planning.sizes import in_units
from optimum_gen.planning.vision import with_vision

logger = logging.getLogger(__name__)

MOST_FOR_WEIGHTS = 0.9  # of the memory


class RunParts(NamedTuple):
    """The parts of a run that decide its memory."""

    options: Options
    device: Device
    group: Group
    source: Source
    fp8: Run | None
    assistant: Assistant | None


def must_stream(run: RunParts) -> bool:
    """Whether a run in high precision would have too little memory left beside its weights."""
    source, device, fp8 = run.source, run.device, run.fp8
    if source.family is None or device.name == "cpu":  # which maps the files
        return False
    if not (fp8.measures if fp8 else weight_format(source.config, run.options.quantize) is None):
        return False
    return any(run.group.gather(_footprint(run).weights > MOST_FOR_WEIGHTS * device.memory().total))


def warn_if_too_large(run: RunParts, longest: int | None) -> None:
    """`longest` is the job's longest prompt with its new tokens, if that is known. Activations are not counted."""
    options, device = run.options, run.device
    if run.source.family is None or options.page_size is not None:  # a pool was fitted to the memory at the start
        return
    memory, shapes = device.memory().total, SlotShapes.from_options(options, device.default_prefill_chunk)
    capacity = shapes.capacity(longest or options.max_length or 0)
    footprint = _footprint(run)
    programs = _programs(run, footprint, shapes, capacity, longest)
    if footprint.total(shapes, capacity, programs) <= memory:
        return
    if footprint.weights > memory:
        needs, size = "The weights", footprint.weights
        remedy = "Use more cards" + (", or --bf16" if device.weight_dtype.itemsize > 2 else "")
    else:
        needs = f"The weights and a cache of {shapes.max_rows} x {capacity}"
        size, graphs = footprint.total(shapes, capacity, programs), footprint.graphs(programs)
        remedy = "Lower --batch_size or the lengths, or use more cards"
        if graphs:
            needs += f", with {in_units(graphs)} of graphs,"
        if size - graphs <= memory and not options.limit_hpu_graphs:
            remedy += ", or add --limit_hpu_graphs"
    if size > memory:
        logger.warning(
            "%s need %s, but the %s has %s. %s; `optimum-gen plan` shows what fits.",
            *(needs, in_units(size), device.name, in_units(memory), remedy),
        )


def _programs(run: RunParts, footprint: Footprint, shapes: Shapes, capacity: int, longest: int | None) -> list[Program]:
    """Those of a server, which meets every length. A job whose prompts are not known here has at least two."""
    if not (run.device.name == "hpu" and run.device.captures and capacity):
        return []
    if longest is None and (length := run.options.max_length):
        requests = [(prompt, length - prompt) for prompt in range(1, length, SHORTEST_QUERY)]  # some on every rung
        workload = Workload(requests, copies=shapes.max_rows)
    else:
        workload = Workload([(1, 2)])
    return list_programs(workload, shapes, run.options, run.group.size, shapes_of(footprint))


def _footprint(run: RunParts) -> Footprint:
    fp8 = run.fp8.config if run.fp8 is not None and run.device.name == "hpu" else None
    source, group = run.source, run.group
    assert source.family is not None
    model = (source.config, source.family, source.architecture)
    layout = Layout(*model, run.options, fp8, run.device.cache_dtype, source.held_adapters)
    own = layout.footprint(group.rank, group.size)
    return with_drafts(with_vision([own], source.vision, run.options), run.assistant, run.options, run.device)[0]
