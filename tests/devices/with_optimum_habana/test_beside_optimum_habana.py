"""An outside check of the stand-in: real optimum-habana, which is known to work on cards, must work on it too."""

import json
import subprocess
import sys
from pathlib import Path

from standin.child import stand_in_environment

from support.checker import plain_greedy, random_prompts
from support.checkpoints import ROOT, save_tiny


def test_both_give_transformers_tokens_and_ours_needs_fewer_syncs(tmp_path):
    [prompt] = random_prompts([20])
    expected = plain_greedy(save_tiny(tmp_path), prompt, 128)
    save_tiny(tmp_path, eos_token_id=min(set(range(131)) - set(expected)))  # honoured, but it never comes

    def counts(script):
        command = [sys.executable, script, tmp_path, "--prompt_ids", *map(str, prompt)]
        result = subprocess.run(command, env=stand_in_environment(), capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    theirs = counts(ROOT / "tests/standin/optimum_habana_peer.py")
    ours = counts(Path(__file__).with_name("our_counts.py"))
    assert theirs["tokens"] == ours["tokens"] == expected
    assert (theirs["graphs"], theirs["syncs"]) == (6, 138)
    assert ours["graphs"] <= 6
    assert ours["syncs"] <= 24
