"""Compares a generator whose weights were updated with a new one that loaded the same weights."""

import copy
import functools

import torch

from optimum_gen import Generator, SamplingParams
from optimum_gen.diagnostics import tiny
from support.checker import random_prompts

PAGES = {"page_size": 4, "batch_size": 2}
NO_DRAFTS = {"prompt_lookup_num_tokens": 0}  # a CPU paces them by the clock, so its count of graphs would vary


@functools.cache
def old_and_new(model_type, variant=None, **overrides):
    """Two tiny models that differ in every weight. Do not change them."""
    return tuple(tiny.tiny_model(model_type, variant, seed, **overrides) for seed in (0, 1))


def variants_of(model_type):
    """Each (model_type, variant) of one family or, for None, of all."""
    return [each for each in tiny.tiny_variants() if model_type in (None, each[0])]


def changed(model):
    """A copy with noise on every parameter."""
    model, noise = copy.deepcopy(model), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn(parameter.shape, generator=noise)
    return model


def answers(generator, adapter=None):
    """A greedy and a sampled completion with their log-probabilities. With pages, a second call finds the prompts."""
    prompts = random_prompts([9, 10], generator.processor.vocab_size)
    usual = {"max_new_tokens": 3, "ignore_eos": True, "logprobs": True, "adapter": adapter}
    each = [SamplingParams(**usual), SamplingParams(do_sample=True, seed=1, **usual)]
    return [(done.token_ids, done.logprobs, done.cached_tokens) for done in generator.generate(prompts, each)]


def mixed(old, tensors):
    """A copy of `old` with these tensors."""
    model = copy.deepcopy(old)
    assert not model.load_state_dict(tensors, strict=False).unexpected_keys
    return model


def check_update(old, new, tensors=None, **options):
    """After the update, every bit of the answers is a new generator's, and no graph is built. Returns the generator."""
    options = NO_DRAFTS | options
    generator = Generator(old, **options)
    before = answers(generator)
    graphs = generator.graphs_built
    generator.update_weights(new.state_dict() if tensors is None else tensors)
    after = answers(generator)
    assert generator.graphs_built == graphs
    assert after != before
    assert after == answers(Generator(new, **options))
    return generator
