"""The graphs that warm-up builds on a card."""

from typing import NamedTuple

from optimum_gen.devices.hpu.capture_rule import is_worth_a_graph
from optimum_gen.engine.shapes import Shape, Shapes
from optimum_gen.engine.speculative.shapes import AssistantShapes, HeadShapes
from optimum_gen.engine.warm_up import DRAFT, PAGE_COPY, PAGE_RESET, Workload, ranker_name, sampler_name, sampler_rungs
from optimum_gen.options import Options


class Program(NamedTuple):
    """A step of one shape, a sampler, or work on a page."""

    name: str
    tokens: int = 0  # that pass through the model, in all its rows
    is_decode: bool = True  # so without pages it has a row for each slot
    pages: int = 0  # that it gathers
    is_captured: bool = False
    is_for_drafts: bool = False  # a step of a draft model, or of a checkpoint's own head

    def resized(self, max_rows: int, new_max_rows: int) -> "Program":
        return self._replace(tokens=self.tokens // max_rows * new_max_rows) if self.is_decode else self


def list_programs(
    workload: Workload,
    shapes: Shapes,
    options: Options,
    ranks: int,
    drafts: AssistantShapes | HeadShapes | None = None,
) -> list[Program]:
    """In warm-up's order, which decides who gets a graph under `max_graphs`."""
    steps = workload.steps(shapes, options.batch_size)
    captures, graphs = options.wants_graphs and not options.torch_compile, 0
    programs = _steps(workload, shapes, steps, captures)
    for rows in sampler_rungs(steps, shapes):
        programs += [Program(sampler_name(rows, count)) for count in sorted(workload.samplers)]
        programs += [Program(ranker_name(rows, count)) for count in sorted(workload.beam_candidates)]
    if drafts is not None and (steps := drafts.steps(shapes := drafts.own_shapes(shapes), workload, steps)):
        own = _steps(workload, shapes, steps, captures)
        for rows in sampler_rungs((shape for shape in steps if shape.decodes), shapes):
            own += [Program(sampler_name(rows, count)) for count in sorted(workload.samplers)]
        programs += [each._replace(name=f"{DRAFT} {each.name}", is_for_drafts=True) for each in own]
    for index, each in enumerate(programs):
        if captures and graphs != options.max_graphs and is_worth_a_graph(options, ranks, each.is_decode, each.tokens):
            programs[index], graphs = each._replace(is_captured=True), graphs + 1
    return programs


def _steps(workload: Workload, shapes: Shapes, steps: list[Shape], captures: bool) -> list[Program]:
    programs = []
    if captures and shapes.captures_page_work:
        programs = [Program(PAGE_RESET)] + [Program(PAGE_COPY)] * workload.copies_pages(shapes)
    for shape in steps:
        pages = shape.context_len // shapes.page_size * (1 if shape.decodes else shape.rows)
        programs.append(Program(str(shape), shape.rows * shape.query_len, shape.decodes, pages))
    return programs
