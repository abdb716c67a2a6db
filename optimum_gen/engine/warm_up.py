"""What warm-up must know of a job, so that no request waits for a graph to be built."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from optimum_gen.engine.beam import BeamSearch
from optimum_gen.engine.buckets import Buckets, Shape, in_warm_up_order
from optimum_gen.engine.sequence import Sequence
from optimum_gen.params import SamplingParams

SHORTLIST = 64  # with top_k up to this, the sampler need not search the vocabulary
PAGE_RESET, PAGE_COPY = "page reset", "page copy"
DRAFT = "for drafting:"  # before the names of a proposer's programs


def candidates_needed(all_params: Iterable[SamplingParams], vocab_size: int) -> int:
    """How many of the best tokens the sampler must rank for these requests, or 0 if a plain argmax serves them all."""
    needed = 0
    for params in all_params:
        if params.do_sample and (params.top_k > SHORTLIST if params.top_k else (params.top_p or 1.0) < 1.0):
            return vocab_size
        bans = params.min_new_tokens or params.bad_words or params.no_repeat_ngram_size
        if params.do_sample or bans or (params.repetition_penalty or 1.0) != 1.0:
            needed = min(SHORTLIST, vocab_size)
    return needed


def sampler_name(rows: int, candidates: int) -> str:
    return f"sampler over {candidates}, for {rows}"


def ranker_name(rows: int, count: int) -> str:
    return f"best {count} for beams, for {rows}"


def sampler_rungs(shapes: Iterable[Shape], buckets: Buckets) -> list[int]:
    """The counts of rows at which these steps pick tokens."""
    return sorted({buckets.row_rung(shape.rows) for shape in shapes if shape.kind != "score"})


@dataclass(frozen=True)
class Workload:
    """As much of a job as decides its graphs."""

    lengths: Collection[tuple[int, int]]  # of each prompt, and of what it may generate
    samplers: Collection[int] = ()  # each by how many candidates it ranks
    beam_candidates: Collection[int] = ()
    beams: int = 1
    stops_early: bool = True
    scoring: bool = False
    copies: int = 1  # of each of `lengths`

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
        lengths = [(prompt, max_length - prompt) for prompt in range(1, max_length)]
        return cls(lengths, {min(SHORTLIST, vocab_size), vocab_size}, scoring=scoring, copies=batch_size)

    def copies_pages(self, buckets: Buckets) -> bool:
        return bool(self.beam_candidates) or buckets.shares_prefixes

    def shapes(self, buckets: Buckets, batch_size: int, capacity: int = 0) -> list[Shape]:
        """Those that it can reach, in a cache that may hold `capacity` already."""
        capacity = max(capacity, buckets.capacity(max(prompt + new for prompt, new in self.lengths)))
        # Beams fill several slots each, so even a short job may be admitted in several waves.
        repeats = self.copies * (self.beams if len(self.lengths) * self.copies > batch_size else 1)
        counts = Counter({length: count * repeats for length, count in Counter(self.lengths).items()})
        shapes = set(buckets.job_shapes(counts, capacity, self.stops_early))
        if self.scoring:
            shapes = shapes.union(*map(buckets.scoring_shapes, {shape.capacity for shape in shapes}))
        return in_warm_up_order(shapes)
