"""What warm-up must know of a job, so that no request waits for a graph to be built."""

from collections.abc import Collection
from dataclasses import dataclass

from optimum_gen.request import ImageLoad, PromptImage, Request
from optimum_gen.sampling.candidates import all_candidate_counts, beam_candidates, candidates_needed
from optimum_gen.text.vocabulary import Vocabulary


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
    images: ImageLoad | None = None

    @classmethod
    def of(
        cls, requests: Collection[Request], vocabulary: Vocabulary, vocab_size: int, scoring: bool = False
    ) -> "Workload":
        """The workload of these requests, which all generate."""
        plain = [request.params for request in requests if request.params.beams == 1]
        beams = {request.params.beams for request in requests}
        return cls(
            lengths=[(len(request.prompt.token_ids), request.task.max_new_tokens) for request in requests],
            samplers={candidates_needed([params], vocab_size) for params in plain} - {0},
            beam_candidates={beam_candidates(count, vocabulary.eos_ids) for count in beams - {1}},
            beams=max(beams),
            stops_early=any(any(vocabulary.ends(request.params)) for request in requests),
            scoring=scoring,
            images=_image_load([image for request in requests for image in request.prompt.images]),
        )

    @classmethod
    def anything(
        cls, max_length: int, batch_size: int, vocab_size: int, scoring: bool = False, images: ImageLoad | None = None
    ) -> "Workload":
        """The workload of any prompts that fit, with any sampling settings."""
        lengths = [(prompt, max_length - prompt) for prompt in range(1, max_length)]
        return cls(lengths, all_candidate_counts(vocab_size), scoring=scoring, copies=batch_size, images=images)


def _image_load(images: list[PromptImage]) -> ImageLoad | None:
    if not images:
        return None
    return ImageLoad(sorted({image.encoder_size for image in images}), images[0].is_two_way)
