"""The graphs that warm-up builds on a card."""

from collections.abc import Iterable
from typing import NamedTuple

from optimum_gen.devices.hpu.capture_rule import is_worth_a_graph
from optimum_gen.engine.buckets import Shape
from optimum_gen.options import Options


class Program(NamedTuple):
    """A step of one shape, or a sampler."""

    name: str
    tokens: int  # that pass through the model, in all its rows
    is_decode: bool  # so it has a row for each slot
    is_captured: bool

    def resized(self, slots: int, new_slots: int) -> "Program":
        return self._replace(tokens=self.tokens // slots * new_slots) if self.is_decode else self


def list_programs(shapes: Iterable[Shape], pickers: Iterable[str], options: Options, ranks: int) -> list[Program]:
    """In warm-up's order, which decides who gets a graph under `max_graphs`."""
    steps = [(str(shape), shape.rows * shape.width, shape.decodes) for shape in shapes]
    captures, graphs, programs = options.use_hpu_graphs and not options.torch_compile, 0, []
    for name, tokens, is_decode in steps + [(name, 0, True) for name in pickers]:
        is_captured = captures and graphs != options.max_graphs and is_worth_a_graph(options, ranks, is_decode, tokens)
        graphs += is_captured
        programs.append(Program(name, tokens, is_decode, is_captured))
    return programs
