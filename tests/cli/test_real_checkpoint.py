"""The founding command on SmolLM2-135M-Instruct."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from optimum_gen.cli.main import run
from support.checkpoints import SMOLLM

FLAGS = """--attn_softmax_bf16 --use_hpu_graphs --trust_remote_code --trim_logits --use_kv_cache --bucket_size 128
    --bucket_internal --use_flash_attention --flash_attention_recompute --max_new_tokens 128 --batch_size 1
    --warmup 0 --n_iterations 1"""


@pytest.mark.slow
def test_the_tokens_are_transformers_greedy_ones(tmp_path):
    def completion(*extra):
        flags = ["--model_name_or_path", SMOLLM, *FLAGS.split(), "--output_dir", str(tmp_path), *extra]
        assert run("run_generation", flags) == 0
        return json.loads((tmp_path / "results.json").read_text())["completions"][0]

    ours = completion()
    prompt = AutoTokenizer.from_pretrained(SMOLLM).encode(ours["prompt"])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(SMOLLM).float()(torch.tensor([prompt + ours["token_ids"]])).logits
    assert len(ours["token_ids"]) == 128
    assert ours["token_ids"] == logits[0, len(prompt) - 1 : -1].argmax(-1).tolist()
    # This checkpoint is stored in bfloat16, so with float32 activations --bf16 loses nothing.
    assert completion("--bf16", "--float32_activations") == ours
