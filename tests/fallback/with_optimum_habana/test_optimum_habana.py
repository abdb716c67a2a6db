"""A model without a family on the stand-in, where optimum-habana is installed."""

import contextlib
import io
import json
import os
import sys
import tempfile
import types
from pathlib import Path

import pytest
from standin.child import Launch

# optimum-habana looks for the bridge's version in the output of `pip list`.
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
LAUNCH = Launch("lazy", __file__, timeout=600, PT_HPU_LAZY_MODE=1, PATH=PATH, PIP_DISABLE_PIP_VERSION_CHECK=1)
PROMPTS = ["Hello there", "Hi"]


@pytest.mark.parametrize(("launch", "case"), LAUNCH.cases())
def test_on_the_stand_in(launch, case):
    launch.check(case)


def case_only_the_command_uses_it_and_both_give_the_same_tokens():
    import habana_frameworks.torch.core  # noqa: F401
    import torch
    from gaudi_standin import stats
    from transformers import AutoConfig, AutoModelForCausalLM

    from optimum_gen import Generator, SamplingParams
    from optimum_gen.cli.main import main
    from optimum_gen.diagnostics.tiny import DIMENSIONS
    from optimum_gen.model import registry
    from support.checker import plain_greedy
    from support.checkpoints import byte_tokenizer

    registry.model_types = list  # nearly every type that optimum-habana speeds up has a family here
    torch.manual_seed(0)
    tokenizer = byte_tokenizer()
    config = AutoConfig.for_model("stablelm", **DIMENSIONS | {"vocab_size": len(tokenizer), "initializer_range": 0.3})
    model = AutoModelForCausalLM.from_config(config).eval()
    expected = [plain_greedy(model, tokenizer.encode(prompt), 8) for prompt in PROMPTS]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        completions = Generator.from_pretrained(folder).generate(
            PROMPTS, SamplingParams(max_new_tokens=8, ignore_eos=True)
        )
        assert [completion.token_ids for completion in completions] == expected
        assert "optimum.habana" not in sys.modules

        # One vision tokenizer of optimum-habana imports torchvision, which is not among its declared dependencies.
        sys.modules.setdefault("torchvision", types.SimpleNamespace(transforms=None))
        flags = f"--use_hpu_graphs --reuse_cache --max_new_tokens 8 --warmup 1 --n_iterations 1 --output_dir {folder}"
        with contextlib.redirect_stderr(io.StringIO()) as log, stats.counting() as counts:
            assert main(["generate", folder, *flags.split(), "--prompt", *PROMPTS]) == 0, log.getvalue()
        results = json.loads(Path(folder, "results.json").read_text())
    assert "runs through optimum-habana" in log.getvalue() and "a family: --reuse_cache\n" in log.getvalue()
    assert [completion["token_ids"] for completion in results["completions"]] == expected
    assert counts["graphs"] == 2 * len(PROMPTS), "each prompt has one graph to read it, and one to decode"
