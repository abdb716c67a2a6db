"""The manual's example of reinforcement learning."""

import re

import torch

from support.checkpoints import ROOT

GUIDE = ROOT / "docs" / "guides" / "reinforcement-learning.md"


def test_the_reward_improves(capsys):
    [example] = re.findall(r"```python\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL)
    with torch.random.fork_rng(devices=[]):
        exec(compile(example, GUIDE.name, "exec"), {})
    rewards = [float(reward) for reward in re.findall(r"^reward (\S+)$", capsys.readouterr().out, re.MULTILINE)]
    assert rewards[0] < 0.15  # one token in 16, by chance
    assert rewards[-1] > 0.5
