"""optimum-habana's flags for quantized checkpoints, and the plans of real ones."""

import json
import re

import pytest

from optimum_gen.cli.main import main
from support.checkpoints import byte_tokenizer, save_tiny
from support.quantized import write

BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
DEEPSEEK_R1 = {
    "model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
    "num_hidden_layers": 61, "first_k_dense_replace": 3, "num_attention_heads": 128, "num_key_value_heads": 128,
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
    "n_group": 8, "topk_group": 4, "max_position_embeddings": 163840, "quantization_config": BLOCKS,
}  # fmt: skip
LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}


def generate(capsys, folder, *flags):
    arguments = ["--device=cpu", "--prompt=hi", "--max_new_tokens=3", "--warmup=0", "--n_iterations=1"]
    status = main(["generate", str(folder), "--no-use_hpu_graphs", *arguments, *flags])
    return status, *capsys.readouterr()


@pytest.mark.parametrize(
    ("layout", "flag", "other"),
    [("GPTQ", "with_autogptq", "with_autoawq"), ("AWQ", "with_autoawq", "with_autogptq"), ("GPTQ", "with_inc", None)],
)
def test_a_loading_flag_runs_its_format_and_refuses_another(tmp_path, capsys, layout, flag, other):
    write(tmp_path, layout, vocab_size=len(byte_tokenizer()))
    byte_tokenizer().save_pretrained(tmp_path)
    status, out, _ = generate(capsys, tmp_path, f"--load_quantized_model_{flag}")
    assert (status, "hi" in out) == (0, True)
    if other:
        status, _, error = generate(capsys, tmp_path, f"--load_quantized_model_{other}")
        assert (status, f"this one is {layout}" in error) == (2, True)


def test_check_takes_a_quantized_checkpoint_for_its_sizes(tmp_path):
    assert main(["check", write(tmp_path, "AWQ"), "--device=cpu", "--paths", "long prompt"]) == 0


def test_flags_on_a_plain_checkpoint(tmp_path, capsys):
    save_tiny(tmp_path)
    status, _, error = generate(capsys, tmp_path, "--quantize_with_bnb")
    assert (status, "14 nf4 layers" in error) == (0, True)
    for flags, message in (
        (["--load_quantized_model_with_inc"], "this one is plain"),
        (["--quantize_with_bnb", "--quantize=int8"], "--quantize int8 is given too"),
    ):
        status, _, error = generate(capsys, tmp_path, *flags)
        assert (status, message in error) == (2, True)


@pytest.mark.parametrize(
    ("config", "flags", "name", "gibibytes"),
    [
        # 654 G weights of routed experts, and a share of the rest, of which the embedding and more are whole.
        (DEEPSEEK_R1, "--card gaudi3 --world_size 8 --parallel_strategy ep", "FP8", 81),
        (DEEPSEEK_R1, "--card gaudi2 --world_size 16 --parallel_strategy ep", "FP8", 42),
        (LLAMA_70B | {"quantization_config": {"quant_method": "fp8"}}, "--card gaudi2", "FP8", 68),
        (LLAMA_70B | {"quantization_config": {"quant_method": "awq"}}, "--card gaudi2", "AWQ", 37),
    ],
)
def test_real_models_fit(tmp_path, capsys, config, flags, name, gibibytes):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["plan", str(tmp_path), "--bf16", "--use_hpu_graphs", *flags.split()]) == 0
    report = capsys.readouterr().out
    assert f"in bfloat16, with {name} weights" in report
    assert "does not fit" not in report
    assert round(float(re.search(r"\n +0 +\S+ +\S+ +([\d.]+) GiB", report)[1])) == gibibytes
