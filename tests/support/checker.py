"""The shared checker: the engine's float32 logits against plain transformers on each unpadded prompt."""

import copy
import functools
import random

import torch

from optimum_gen import SamplingParams
from optimum_gen.diagnostics import tiny
from optimum_gen.diagnostics.verify import record_logits, reference_logits
from optimum_gen.model import registry
from support.plain import Generator

TOLERANCE = 1e-4
# Prompt lengths and new tokens of three calls on one generator. They lie on both sides of buckets of 8,
# outnumber the slots, and need a longer cache and then a shorter one.
CALLS = (((7, 8, 9, 1), 10), ((21, 3), 6), ((11,), 3))

tiny_model = functools.cache(tiny.tiny_model)


def random_prompts(lengths, vocab_size=131, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(vocab_size) for _ in range(length)] for length in lengths]


def plain_logits(model, prompt, tokens):
    """transformers' logits before each of `tokens`, without a cache."""
    with torch.no_grad():
        return model(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :].float()


def plain_greedy(model, prompt, count):
    tokens = []
    for _ in range(count):
        tokens.append(int(plain_logits(model, prompt, [*tokens, 0])[-1].argmax()))
    return tokens


def cached_logits(model, prompt, tokens):
    """From transformers' cached generate. On a copy, since its dynamic RoPE remembers the longest earlier text."""
    return reference_logits(copy.deepcopy(model), prompt, tokens)


def check_prompts(generator, model, prompts, new_tokens):
    # Keys may depend on the length at which they were read, and then a cache changes the answer.
    reference = cached_logits if generator.engine.decoder.architecture.depends_on_length else plain_logits
    requests = generator.processor.requests(prompts, SamplingParams(max_new_tokens=new_tokens, ignore_eos=True))
    recordings = record_logits(generator, requests)
    for completion, logits in recordings:
        assert len(completion.token_ids) == new_tokens
        assert completion.token_ids == logits.argmax(-1).tolist()
        expected = reference(model, completion.prompt_token_ids, completion.token_ids)
        torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)
    return [completion for completion, _ in recordings]


def check_generator(generator, model, calls=CALLS):
    for seed, (lengths, new_tokens) in enumerate(calls):
        check_prompts(
            generator, model, random_prompts(lengths, model.config.get_text_config().vocab_size, seed), new_tokens
        )


def check_family(model_type, variant=None, calls=CALLS, **options):
    """Checks a family's tiny model with these `Generator` keywords, and returns the generator."""
    model = tiny_model(model_type, variant)
    generator = Generator(model, **options)
    check_generator(generator, model, calls)
    return generator


def check_pages(model_type, variant=None, **options):
    """Prefixes that end inside, at and just past a page's end, a full pool, and reuse after eviction."""
    model = tiny_model(model_type, variant)
    generator = Generator(model, batch_size=3, page_size=4, cache_tokens=44, prefill_chunk=16, **options)
    first, other = random_prompts([14, 40], model.config.vocab_size)
    branches = [[*first[:common], (first[common] + 1) % model.config.vocab_size, 5] for common in (6, 8, 9)]
    calls = [([first], 2), (branches, 15), ([other], 4), (branches[:1] * 2, 2)]
    cached = [[each.cached_tokens for each in check_prompts(generator, model, *call)] for call in calls]
    architecture = generator.engine.decoder.architecture
    if architecture.depends_on_length:
        assert cached == [[0], [0, 0, 0], [0], [0, 0]]
    elif architecture.is_recurrent:  # only from the snapshots that earlier branches leave at the ends of pages
        assert cached == [[0], [0, 4, 8], [0], [0, 4]]
    else:
        assert cached == [[0], [6, 8, 9], [0], [0, 7]]
    stats = generator.session.stats()
    assert stats.preempted or generator.engine.scheduler.shapes.window
    assert stats.pages_held == 0
    return generator


def check_drafts_and_beams(model_type, variant=None, **options):
    """Both behind a shared prefix, on a tight pool. With six tokens, prompt lookup always finds drafts."""
    model = tiny_model(model_type, variant, vocab_size=6)
    is_recurrent = registry.find_family(model_type).architecture(model.config.get_text_config()).is_recurrent
    pool = {"batch_size": 2, "page_size": 4, "cache_tokens": 32, "prefill_chunk": 16}
    generator = Generator(model, prompt_lookup_num_tokens=0 if is_recurrent else 2, **pool, **options)
    [shared] = random_prompts([10], vocab_size=6)
    prompts = [[*shared, 0, 1, 2], [*shared, 3, 4]]
    check_prompts(generator, model, prompts, 12)
    assert generator.session.stats().drafted or is_recurrent

    beams = SamplingParams(max_new_tokens=6, num_beams=2, num_return_sequences=2, ignore_eos=True, logprobs=True)
    reference = cached_logits if generator.engine.decoder.architecture.depends_on_length else plain_logits
    for beam in generator.generate(prompts, beams):
        logprobs = reference(model, beam.prompt_token_ids, beam.token_ids).log_softmax(-1)
        expected = logprobs[range(6), beam.token_ids]
        torch.testing.assert_close(torch.tensor(beam.logprobs), expected, atol=TOLERANCE, rtol=0)
    assert generator.session.stats().pages_held == 0
    return generator
