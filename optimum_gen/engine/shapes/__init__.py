"""The few shapes that steps are padded to. Pure functions of lengths: no tensors, no state."""

from optimum_gen.engine.shapes.base import (
    SCORE_TOKENS,
    SMALLEST_WIDTH,
    Shape,
    Shapes,
    SlotShapes,
    Span,
    in_warm_up_order,
    ladder,
    open_ended_length,
)
from optimum_gen.engine.shapes.paged import CardPageShapes, CpuPageShapes, refuse_rewinding, shapes_for

__all__ = [
    "SCORE_TOKENS",
    "SMALLEST_WIDTH",
    "CardPageShapes",
    "CpuPageShapes",
    "Shape",
    "Shapes",
    "SlotShapes",
    "Span",
    "in_warm_up_order",
    "ladder",
    "open_ended_length",
    "refuse_rewinding",
    "shapes_for",
]
