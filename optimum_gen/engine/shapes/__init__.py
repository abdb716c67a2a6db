"""The few shapes that steps are padded to. Pure functions of lengths: no tensors, no state."""

from optimum_gen.engine.shapes.base import SCORE_TOKENS, SHORTEST_QUERY, Shapes
from optimum_gen.engine.shapes.card_pages import CardPageShapes
from optimum_gen.engine.shapes.choose import refuse_rewinding, shapes_for
from optimum_gen.engine.shapes.cpu_pages import CpuPageShapes
from optimum_gen.engine.shapes.paged import PagedShapes
from optimum_gen.engine.shapes.program_list import ProgramList
from optimum_gen.engine.shapes.shape import Shape, Span, ladder
from optimum_gen.engine.shapes.slots import SlotShapes, open_ended_length

__all__ = [
    "SCORE_TOKENS",
    "SHORTEST_QUERY",
    "CardPageShapes",
    "CpuPageShapes",
    "PagedShapes",
    "ProgramList",
    "Shape",
    "Shapes",
    "SlotShapes",
    "Span",
    "ladder",
    "open_ended_length",
    "refuse_rewinding",
    "shapes_for",
]
