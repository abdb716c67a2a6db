"""Runs everything that a job can reach once, on filler, so that no request waits for a graph to be built."""

from collections.abc import Collection
from dataclasses import dataclass

from tqdm import tqdm

from optimum_gen.engine.beam import BeamSearch
from optimum_gen.engine.buckets import Shape
from optimum_gen.engine.runner import FILLER, Runner
from optimum_gen.engine.sampling import SHORTLIST, candidates_needed
from optimum_gen.engine.sequence import Sequence


@dataclass(frozen=True)
class Workload:
    """As much of a job as decides its graphs."""

    lengths: Collection[tuple[int, int]]  # of each prompt, and of what it may generate
    samplers: Collection[int] = ()  # each by how many candidates it ranks
    beam_candidates: Collection[int] = ()
    beams: int = 1
    stops_early: bool = True
    scoring: bool = False

    @classmethod
    def of(cls, sequences: Collection[Sequence], vocab_size: int, scoring: bool = False) -> "Workload":
        plain = [sequence for sequence in sequences if not isinstance(sequence, BeamSearch)]
        return cls(
            lengths=[(len(sequence.prompt), sequence.max_new_tokens) for sequence in sequences],
            samplers={candidates_needed([sequence.params], vocab_size) for sequence in plain} - {0},
            beam_candidates={sequence.candidates for sequence in sequences if isinstance(sequence, BeamSearch)},
            beams=max(sequence.width for sequence in sequences),
            stops_early=any(sequence.may_stop_early for sequence in sequences),
            scoring=scoring,
        )

    @classmethod
    def anything(cls, max_length: int, batch_size: int, vocab_size: int, scoring: bool = False) -> "Workload":
        """Any prompts that fit, with any sampling settings."""
        lengths = [(prompt, max_length - prompt) for prompt in range(1, max_length)] * batch_size
        return cls(lengths, {min(SHORTLIST, vocab_size), vocab_size}, scoring=scoring)


def warm_up(runner: Runner, shapes: list[Shape], workload: Workload, progress: bool) -> None:
    picker, capacity = runner.picker, 0
    for shape in tqdm(shapes, desc="Warming up", unit="shape", disable=not progress):
        runner.reserve(shape.capacity)
        runner.programs.cause = "warm-up"
        if shape.capacity != capacity:
            capacity = shape.capacity
            runner.clear_slot(0)
            if workload.beam_candidates:
                runner.copy_slot(0, 1)
        _run_on_filler(runner, shape)
    picker.set_seen(0, [])
    picker.set_banned({})
    for candidates in sorted(workload.samplers):
        picker.sample({}, candidates, turn=0)
    for count in sorted(workload.beam_candidates):
        picker.options({}, count)
        picker.set_tokens({})
    runner.device.synchronize()
    runner.programs.cause = "not covered by warm-up"


def _run_on_filler(runner: Runner, shape: Shape) -> None:
    filler = dict.fromkeys(range(shape.rows), FILLER)
    if shape.kind == "decode":
        runner.decode(shape, {}, turn=0)
    elif shape.kind == "draft":
        runner.check_drafts(shape, {})
        runner.pick_column(0, picking=(), turn=0)
    elif shape.kind == "score":
        runner.score(shape, filler)
    else:
        runner.prefill(shape, filler, picking=(), turn=0)
