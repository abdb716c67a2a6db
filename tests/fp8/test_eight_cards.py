"""The project's founding command, in a short form on the stand-in. This is the only launch of eight ranks."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fp8.workflow import nodes
from standin.child import stand_in_environment

from support.checkpoints import ROOT, save_starcoder2_48_heads

RANKS, HEADS, HEAD_DIM = 8, 48, 8
FLAGS = (
    "--model_name_or_path model --attn_softmax_bf16 --use_hpu_graphs --trust_remote_code --trim_logits --use_kv_cache "
    "--bucket_size 128 --bucket_internal --use_flash_attention --flash_attention_recompute --batch_size 1 --bf16 "
    "--max_new_tokens 4 --warmup 1 --n_iterations 1"
)


def launch(config, ranks):
    spawn = [ROOT / "scripts/gaudi_spawn.py", "--use_deepspeed", "--world_size", str(ranks)] if ranks > 1 else []
    result = subprocess.run(
        [sys.executable, *spawn, ROOT / "scripts/run_generation.py", *FLAGS.split()],
        env=stand_in_environment(QUANT_CONFIG=ROOT / "quantization_config" / config),
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    assert result.stdout.count("Throughput") == result.stdout.count("Warming up iteration") == 1  # rank 0 alone
    assert result.stderr.count("FP8: ") == 1
    return result.stderr


def test_eight_cards_measure_and_fewer_quantize():
    model = save_starcoder2_48_heads("model")
    launch("maxabs_measure.json", RANKS)

    attention = model.model.layers[0].self_attn
    queries = attention.q_proj.weight.to(torch.bfloat16).abs().split(HEADS // RANKS * HEAD_DIM)
    assert len(queries) == RANKS
    for rank, own_heads in enumerate(queries):
        file = Path(f"hqt_output/measure_hooks_maxabs_{rank}_{RANKS}.json")
        assert file.with_suffix(".npz").stat().st_size
        measured = {path.removeprefix("model.layers.0.self_attn."): node for path, node in nodes(file).items()}
        assert measured.keys() >= {"o_proj", "k_cache", "v_cache", "fused_scaled_dot_product_attention", "lm_head"}
        # The largest weight tells which rows a rank holds: those of its six query heads.
        assert measured["q_proj"]["params"]["weight"] == [[pytest.approx(own_heads.max().item())]]

    for ranks in (2, 1):
        log = launch("maxabs_quant.json", ranks)
        assert f"FP8: quantized {len(measured)} modules" in log
        assert "high precision" not in log
