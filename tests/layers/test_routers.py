"""Routers against a token-by-token reading of their rules, and what a mixture reports about its choices."""

import math
import random

import pytest
import torch
from torch.nn import functional as F

from optimum_gen.diagnostics.tiny import tiny_config
from optimum_gen.layers.routers import Groups, Router, route
from optimum_gen.model import registry
from support.checker import random_prompts, tiny_model
from support.plain import Generator

MIXTURES = [
    name for name in registry.model_types() if registry.find_family(name).architecture(tiny_config(name)).mixture
]


def route_one(router, logits, top_k, normalizes, correction):
    total = sum(map(math.exp, logits))
    scores = [1 / (1 + math.exp(-each)) if router.sigmoid else math.exp(each) / total for each in logits]
    merits, allowed = [score + bias for score, bias in zip(scores, correction, strict=True)], range(len(logits))
    if groups := router.groups:
        size = len(logits) // groups.count
        runs = [range(start, start + size) for start in range(0, len(logits), size)]
        runs.sort(key=lambda run: -sum(sorted(merits[index] for index in run)[-groups.judged_by :]))
        allowed = [index for run in runs[: groups.chosen] for index in run]
    chosen = sorted(allowed, key=lambda index: -merits[index])[:top_k]
    divisor = sum(scores[index] for index in chosen) if normalizes else 1
    return chosen, [scores[index] / divisor * router.scale for index in chosen]


@pytest.mark.parametrize("seed", range(20))
def test_any_router_follows_its_rules(seed):
    rng, noise = random.Random(seed), torch.Generator().manual_seed(seed)
    groups = rng.choice([None, Groups(4, 2), Groups(3, 1, judged_by=2), Groups(6, 3, judged_by=2)])
    router = Router(sigmoid=rng.random() < 0.5, groups=groups, scale=rng.choice([1.0, 2.5]))
    top_k, normalizes = rng.randint(1, 4), rng.random() < 0.5
    logits = 2 * torch.randn(9, 12, generator=noise)
    # Below zero, where an expert of another group must still lose.
    correction = rng.choice([None, torch.randn(12, generator=noise) - 2])
    _, chosen, weights = route(router, logits, top_k, normalizes, correction, None)
    biases = [0] * 12 if correction is None else correction.tolist()
    expected = [route_one(router, row, top_k, normalizes, biases) for row in logits.tolist()]
    assert chosen.tolist() == [each for each, _ in expected]
    torch.testing.assert_close(weights, torch.tensor([each for _, each in expected]))


def test_sigmoids_that_saturate_keep_their_order_and_give_no_nan():
    logits = torch.tensor([[30.0, 50.0, 40.0], [-300.0, -200.0, -400.0]])
    _, chosen, weights = route(Router(sigmoid=True), logits, 2, True, None, None)
    assert (chosen.tolist(), weights.tolist()) == ([[1, 2], [1, 0]], [[0.5, 0.5], [0, 0]])


@pytest.mark.parametrize("model_type", MIXTURES)
def test_losses_and_load_follow_the_experts_that_ran(model_type):
    generator = Generator(tiny_model(model_type), device="cpu", count_expert_load=True)
    decoder, logits, chosen = generator.engine.decoder, [], []
    mixture = decoder.architecture.mixture
    for index in mixture.layers:
        block = decoder.layers[index].get_submodule(decoder.family.moe)
        block.gate.register_forward_hook(lambda _gate, _inputs, output: logits.append(output[:9]))

        def spy(hidden, routing, weights, run=block.call_dynamic_moe_op):
            chosen.append(routing.view(-1, mixture.top_k)[:9])
            return run(hidden, routing, weights)

        block.call_dynamic_moe_op = spy
    losses = generator.model(
        random_prompts([12]), attention_mask=[[1] * 9 + [0] * 3], output_moe_losses=True
    ).moe_losses
    for index, own_logits, own_chosen in zip(mixture.layers, logits, chosen, strict=True):
        scores = own_logits.sigmoid() if mixture.router.sigmoid else own_logits.exp()
        choices = F.one_hot(own_chosen, mixture.experts)
        shares = (choices if mixture.top_k > 2 else choices[:, :1]).float().mean((0, 1))
        expected = mixture.experts * ((scores / scores.sum(-1, keepdim=True)).mean(0) * shares).sum()
        torch.testing.assert_close(losses[index], expected)
        assert decoder.expert_load()[index] == choices.sum((0, 1)).tolist()


def test_a_float32_router_is_not_rounded_with_the_model():
    model = tiny_model("deepseek_v3")
    ours = Generator(model, device="cpu", dtype="bfloat16").engine.decoder.layers[1].mlp
    theirs = model.model.layers[1].mlp.gate
    assert torch.equal(ours.gate.weight, theirs.weight)
    assert torch.equal(ours.e_score_correction_bias, theirs.e_score_correction_bias)
    assert ours.shared_experts.up_proj.weight.dtype == torch.bfloat16
