"""A driver with static shapes is never asked to pad a chat to the whole context."""

import contextlib

import torch

from optimum_gen.diagnostics.tiny import tiny_model
from optimum_gen.fallback import drivers
from support.checker import plain_greedy


def test_a_long_budget_runs_in_growing_stretches_with_the_same_tokens(monkeypatch):
    monkeypatch.setattr(drivers, "SHORTEST_STRETCH", 4)
    model, prompt, budgets = tiny_model("llama", num_hidden_layers=1), [5, 6, 7], []

    def recording(tokens, new_tokens):
        budgets.append(new_tokens)
        return drivers.ThroughGenerate(model)(tokens, new_tokens)

    with contextlib.closing(drivers.in_stretches(recording)(prompt, 100_000)) as steps:
        made = [int(torch.argmax(next(steps)))]
        while len(made) < 15:
            made.append(int(torch.argmax(steps.send(made[-1]))))
    assert made == plain_greedy(model, prompt, 15)
    assert budgets == [4, 7, 14]
