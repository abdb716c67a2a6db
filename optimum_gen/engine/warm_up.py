"""What warm-up must know of a job, so that no request waits for a graph to be built."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from optimum_gen.engine.shapes import Shape, Shapes, in_warm_up_order
from optimum_gen.request import Request
from optimum_gen.sampling.candidates import SHORTLIST, beam_candidates, candidates_needed
from optimum_gen.text.vocabulary import Vocabulary

PAGE_RESET, PAGE_COPY = "page reset", "page copy"
DRAFT = "for drafting:"  # before the names of a proposer's programs


def sampler_name(rows: int, candidates: int) -> str:
    return f"sampler over {candidates}, for {rows}"


def ranker_name(rows: int, count: int) -> str:
    return f"best {count} for beams, for {rows}"


def sampler_rungs(steps: Iterable[Shape], shapes: Shapes) -> list[int]:
    """The counts of rows at which these steps pick tokens."""
    return sorted({shapes.row_rung(shape.rows) for shape in steps if shape.kind != "score"})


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
    def of(
        cls, requests: Collection[Request], vocabulary: Vocabulary, vocab_size: int, scoring: bool = False
    ) -> "Workload":
        """That of these requests, which all generate."""
        plain = [request.params for request in requests if request.params.beams == 1]
        beams = {request.params.beams for request in requests}
        return cls(
            lengths=[(len(request.prompt.token_ids), request.task.max_new_tokens) for request in requests],
            samplers={candidates_needed([params], vocab_size) for params in plain} - {0},
            beam_candidates={beam_candidates(count, vocabulary.eos_ids) for count in beams - {1}},
            beams=max(beams),
            stops_early=any(any(vocabulary.ends(request.params)) for request in requests),
            scoring=scoring,
        )

    @classmethod
    def anything(cls, max_length: int, batch_size: int, vocab_size: int, scoring: bool = False) -> "Workload":
        """Any prompts that fit, with any sampling settings."""
        lengths = [(prompt, max_length - prompt) for prompt in range(1, max_length)]
        return cls(lengths, {min(SHORTLIST, vocab_size), vocab_size}, scoring=scoring, copies=batch_size)

    def copies_pages(self, shapes: Shapes) -> bool:
        return bool(self.beam_candidates) or shapes.shares_prefixes

    def steps(self, shapes: Shapes, batch_size: int, capacity: int = 0) -> list[Shape]:
        """Those that it can reach, in a cache that may hold `capacity` already."""
        capacity = max(capacity, shapes.capacity(max(prompt + new for prompt, new in self.lengths)))
        # Beams fill several slots each, so even a short job may be admitted in several waves.
        repeats = self.copies * (self.beams if len(self.lengths) * self.copies > batch_size else 1)
        counts = Counter({length: count * repeats for length, count in Counter(self.lengths).items()})
        steps = set(shapes.job_shapes(counts, capacity, self.stops_early))
        if self.scoring:
            steps = steps.union(*map(shapes.scoring_shapes, {shape.capacity for shape in steps}))
        return in_warm_up_order(steps)
