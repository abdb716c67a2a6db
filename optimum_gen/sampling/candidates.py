"""How many of the best tokens the sampler must rank. That count is part of its graph's shape."""

from collections.abc import Collection, Iterable

from optimum_gen.params import SamplingParams

SHORTLIST = 64  # with top_k up to this, the sampler need not search the vocabulary


def candidates_needed(all_params: Iterable[SamplingParams], vocab_size: int) -> int:
    """The count for a step with these requests, or 0 if a plain argmax serves them all."""
    needed = 0
    for params in all_params:
        if params.do_sample and (params.top_k > SHORTLIST if params.top_k else (params.top_p or 1.0) < 1.0):
            return vocab_size
        bans = params.min_new_tokens or params.bad_words or params.no_repeat_ngram_size
        if params.do_sample or bans or (params.repetition_penalty or 1.0) != 1.0:
            needed = min(SHORTLIST, vocab_size)
    return needed


def beam_candidates(num_beams: int, eos_ids: Collection[int]) -> int:
    """The count for beam search: enough that `num_beams` stay open even if every beam's best tokens are EOS."""
    return num_beams * max(2, 1 + len(eos_ids))
