"""The regression that started this project: assign into each layer's [key, value] pair, and go on decoding."""

import torch
from torch.nn import functional as F

from optimum_gen import SamplingParams
from support.checker import TOLERANCE, plain_logits, random_prompts

CACHE_MODES = {
    "bucket_internal": {"bucket_size": 8, "bucket_internal": True},
    "reuse_cache": {"reuse_cache": True},
}


def assign_clones(pairs):
    for pair in pairs:
        for side in range(len(pair)):
            pair[side] = pair[side].clone()
    return pairs


def assign_longer(pairs):
    """What optimum-habana's StarCoder2 did when it raised TypeError."""
    for pair in pairs:
        if pair and pair[0].dim() == 3:  # a recurrent layer's, which has no length
            continue
        for side in range(len(pair)):
            pair[side] = F.pad(pair[side], (0, 0, 0, 8))
    return pairs


def as_tuples(pairs):
    return tuple(tuple(each.clone() for each in pair) for pair in pairs)


def assign_zero_values(pairs):
    for pair in filter(None, pairs):  # a layer that reads another's cache has none
        has_index_keys = pair[0].dim() == 4 and pair[0].shape != pair[-1].shape  # which a short text does not need
        side = 0 if has_index_keys else -1  # a latent serves as the values
        pair[side] = torch.zeros_like(pair[side])
    return pairs


HARMLESS = (assign_clones, assign_longer, as_tuples, assign_clones)


def direct_logits(generator, prompt, edits):
    """Greedy decoding through `generator.model`, with one of `edits` before each step."""
    output, rows = generator.model([prompt]), []
    for position, edit in enumerate(edits, start=len(prompt)):
        rows.append(output.logits.cpu()[0, -1])
        output = generator.model([[int(rows[-1].argmax())]], [position], edit(output.past_key_values))
        _assert_lists(output.past_key_values)
    return torch.stack([*rows, output.logits.cpu()[0, -1]])


def engine_logits(generator, prompt, edits):
    """The same through the engine. Each edit comes after two plain steps, so that a graph is there to go stale."""
    params = SamplingParams(max_new_tokens=2 * len(edits) + 3, ignore_eos=True)
    pending, rows = list(edits), []
    for _ in generator.steps(generator.processor.requests([prompt], params)):
        rows += [each.logits for each in generator.session.last_logits().values()]
        if pending and len(rows) % 2 and len(rows) > 1:
            _assert_lists(generator.past_key_values)
            edited = pending.pop(0)(generator.past_key_values)
            if edited is not generator.past_key_values:
                generator.past_key_values = edited
    assert not pending
    return torch.stack(rows)


def check_assignments(generator, model, decode):
    """`decode` is `direct_logits` or `engine_logits`. The prompt ends just short of a bucket."""
    [prompt] = random_prompts([6], model.config.vocab_size)
    logits = decode(generator, prompt, HARMLESS)
    expected = plain_logits(model, prompt, logits.argmax(-1).tolist())
    torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)

    # A cache that ignored assignments would have passed so far.
    spoiled = decode(generator, prompt, [assign_zero_values])
    assert (spoiled[0] - logits[0]).abs().max() < TOLERANCE
    assert (spoiled[-1] - plain_logits(model, prompt, spoiled.argmax(-1).tolist())[-1]).abs().max() > 100 * TOLERANCE


def _assert_lists(pairs):
    assert type(pairs) is list
    assert all(type(pair) is list and len(pair) <= 2 for pair in pairs) and pairs[0]
