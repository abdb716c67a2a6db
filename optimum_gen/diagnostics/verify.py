"""The logits behind each generated token, from this engine and from plain transformers."""

import inspect
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig

from optimum_gen.generator import Generator
from optimum_gen.loading.source import Source
from optimum_gen.model import registry
from optimum_gen.request import Output, Request
from optimum_gen.results import Completion


class Recording(NamedTuple):
    """One request's completion, and the logits [new tokens, vocabulary] that its tokens were sampled from."""

    completion: Completion
    logits: Tensor


def record_logits(generator: Generator, requests: list[Request]) -> list[Recording]:
    """Run `requests` through the engine's usual steps and graphs."""
    rows: dict[int, dict[int, Tensor]] = defaultdict(dict)  # by request id, then position
    last: dict[int, Output] = {}
    for outputs in generator.steps(requests):
        last.update(outputs)
        for request_id, (position, logits) in generator.session.last_logits().items():
            rows[request_id][position] = logits.clone()
    recordings = []
    for _, output in sorted(last.items()):
        [completion] = output.unwrap()
        own = [rows[output.id][position] for position in range(len(completion.token_ids))]
        recordings.append(Recording(completion, torch.stack(own)))
    return recordings


@torch.no_grad()
def reference_logits(model: Any, prompt: list[int], tokens: list[int]) -> Tensor:
    """transformers' logits before each of `tokens`, after one unpadded prompt.

    From one pass without a cache where that is known to mean the same, since some of transformers' caches are wrong.
    """
    config = model.config
    has_family = config.model_type in registry.model_types()
    if not has_family or registry.find_family(config.model_type).architecture(config).depends_on_length:
        return _generated_logits(model, prompt, tokens)
    last = {"logits_to_keep": len(tokens)} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    return model(torch.tensor([prompt + tokens[:-1]]), use_cache=False, **last).logits[0, -len(tokens) :].float()


def _generated_logits(model: Any, prompt: list[int], tokens: list[int]) -> Tensor:
    """The logits of transformers' own `generate`, when it is made to take `tokens`."""
    vocab_size = model.config.get_text_config().vocab_size
    own_settings, model.generation_config = model.generation_config, GenerationConfig()
    try:
        output = model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            max_new_tokens=len(tokens),
            do_sample=False,
            eos_token_id=vocab_size,  # which never comes
            pad_token_id=vocab_size,
            prefix_allowed_tokens_fn=lambda _row, so_far: [tokens[len(so_far) - len(prompt)]],
            output_logits=True,
            return_dict_in_generate=True,
        )
    finally:
        model.generation_config = own_settings
    return torch.cat(output.logits).float()


def verify(generator: Generator, source: Source, requests: list[Request]) -> list[str]:
    """A report line per prompt. Every rank generates; rank 0 compares."""
    recorded = record_logits(generator, requests)
    if generator.group.rank != 0:
        return []
    model = registry.mend_reference(source.load_plain_model())
    lines = ["", "Against plain transformers on the CPU, in float32:"]
    for number, (completion, ours) in enumerate(recorded, start=1):
        # transformers' dynamic RoPE remembers the longest text that it has seen.
        fresh = source.load_plain_model() if number > 1 and source.architecture.depends_on_length else model
        theirs = reference_logits(fresh, completion.prompt_token_ids, completion.token_ids)
        gap = (ours - theirs).abs().max().item()
        lines.append(f"prompt {number}: largest logit difference {gap:.3g}; {_first_difference(ours, theirs, source)}")
    return lines


def _first_difference(ours: Tensor, theirs: Tensor, source: Source) -> str:
    for index, (own, plain) in enumerate(zip(ours.argmax(-1).tolist(), theirs.argmax(-1).tolist(), strict=True)):
        if own != plain:
            here, there = (f"{token} {source.tokenizer.decode([token])!r}" for token in (own, plain))
            return f"the likeliest token first differs at new token {index + 1}: {here} here, {there} in transformers"
    return f"no token differs, of {len(ours)}"
