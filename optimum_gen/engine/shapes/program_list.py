"""The list of programs that warm-up runs and `plan` prints."""

from collections.abc import Sequence
from typing import NamedTuple

from optimum_gen.engine.shapes.shape import Shape

PAGE_RESET = "page reset"
PAGE_COPY = "page copy"
PAGE_SWAP = "page swap"
WINDOWED = "windowed "  # before the names of the work on the windowed layers' pool
DRAFT = "for drafting:"  # before the names of a proposer's programs


class ProgramList(NamedTuple):
    """What one model must have run so that no request of a workload waits for a graph, in warm-up's order."""

    page_work: Sequence[str] = ()  # of PAGE_RESET, PAGE_COPY and PAGE_SWAP
    steps: Sequence[Shape] = ()
    sampler_rows: Sequence[int] = ()  # the counts of rows at which each sampler and each ranker runs
    samplers: Sequence[int] = ()  # each by how many candidates it ranks
    beam_candidates: Sequence[int] = ()
    encoder_sizes: Sequence[int] = ()  # of the vision encoder, in tokens

    def sampler_names(self) -> list[str]:
        names = []
        for rows in self.sampler_rows:
            names += [sampler_name(rows, count) for count in self.samplers]
            names += [ranker_name(rows, count) for count in self.beam_candidates]
        return names


def sampler_name(rows: int, candidates: int) -> str:
    return f"sampler over {candidates}, for {rows}"


def ranker_name(rows: int, count: int) -> str:
    return f"best {count} for beams, for {rows}"


def encoder_name(tokens: int) -> str:
    return f"vision encoder for {tokens} tokens"
