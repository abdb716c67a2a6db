"""Which of warm-up's programs become graphs on a card, and how large each is."""

from typing import NamedTuple

from optimum_gen.devices.hpu.capture_rule import is_worth_a_graph
from optimum_gen.engine.shapes import ProgramList, Shapes
from optimum_gen.engine.shapes.program_list import DRAFT, encoder_name
from optimum_gen.engine.speculative.shapes import AssistantShapes, HeadShapes
from optimum_gen.engine.warm_up import Workload
from optimum_gen.options import Options


class Program(NamedTuple):
    """A step of one shape, a sampler, or work on a page."""

    name: str
    tokens: int = 0  # that pass through the model, in all its rows
    is_decode: bool = True  # so without pages it has a row for each slot
    pages: int = 0  # that it lists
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
    """The model's programs and its proposer's, in warm-up's order, which decides who gets one of `max_graphs`."""
    captures = options.wants_graphs and not options.torch_compile
    listed = shapes.programs(workload)
    programs = _sized(listed, shapes, captures)
    if drafts is not None:
        draft_shapes = drafts.own_shapes(shapes)
        for each in _sized(drafts.programs(draft_shapes, workload, listed.steps), draft_shapes, captures):
            programs.append(each._replace(name=f"{DRAFT} {each.name}", is_for_drafts=True))
    graphs = 0
    for index, each in enumerate(programs):
        if captures and graphs != options.max_graphs and is_worth_a_graph(options, ranks, each.is_decode, each.tokens):
            programs[index] = each._replace(is_captured=True)
            graphs += 1
    return programs


def _sized(listed: ProgramList, shapes: Shapes, captures: bool) -> list[Program]:
    """The programs with their sizes. Page work counts only where it is captured."""
    programs = []
    if captures and shapes.captures_page_work:
        programs += [Program(name) for name in listed.page_work]
    for shape in listed.steps:
        pages = shape.context_len // shapes.page_size
        if not shape.decodes:  # a decode step's context is one list for all rows
            pages *= shape.rows
        pages += shape.rows * shape.shared_len // shapes.page_size
        programs.append(Program(str(shape), shape.rows * shape.query_len, shape.decodes, pages))
    programs += [Program(name) for name in listed.sampler_names()]
    return programs + [Program(encoder_name(size), size, is_decode=False) for size in listed.encoder_sizes]
