"""How many of the best tokens the sampler must rank. That count is part of its graph's shape."""

from collections.abc import Collection, Iterable

from optimum_gen.params import SamplingParams

SHORTLIST = 64  # with top_k up to this, the sampler need not search the vocabulary
DRAWS = 256  # with top_p alone, it searches only among this many tokens, which the noise favours
LEAST_DRAWN_TOP_P = 0.1  # from here on, the chance that all of those lie outside the nucleus is at most 2e-12


def candidates_needed(all_params: Iterable[SamplingParams], vocab_size: int) -> int:
    """The count for a step with these requests, or 0 if a plain argmax serves them all."""
    return min(max((_candidates(params, vocab_size) for params in all_params), default=0), vocab_size)


def all_candidate_counts(vocab_size: int) -> set[int]:
    """The counts that any request can need."""
    return {min(count, vocab_size) for count in (SHORTLIST, DRAWS, vocab_size)}


def _candidates(params: SamplingParams, vocab_size: int) -> int:
    if not params.do_sample:
        bans = params.min_new_tokens or params.bad_words or params.no_repeat_ngram_size
        return SHORTLIST if bans or (params.repetition_penalty or 1.0) != 1.0 else 0
    if params.top_k:
        return SHORTLIST if params.top_k <= SHORTLIST else vocab_size
    top_p = params.top_p or 1.0
    if top_p >= 1.0:
        return SHORTLIST
    return DRAWS if top_p >= LEAST_DRAWN_TOP_P else vocab_size


def beam_candidates(num_beams: int, eos_ids: Collection[int]) -> int:
    """The count for beam search: enough that `num_beams` stay open even if every beam's best tokens are EOS."""
    return num_beams * max(2, 1 + len(eos_ids))
