"""A checkpoint's own multi-token-prediction head, against transformers' `MtpModel`."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from optimum_gen import InputError, SamplingParams
from optimum_gen.devices.cpu.device import CpuDevice
from support.checker import TOLERANCE, check_prompts, random_prompts
from support.drafts import CONSTANT, record_drafts, save_with_head
from support.plain import Generator
from support.traffic import mixed_traffic

TIGHT = {"batch_size": 3, "page_size": 4, "cache_tokens": 44, "prefill_chunk": 8}


def references(folder, longer, own):
    """transformers' loader looks for the real checkpoints' layer numbers, so the head is filled here."""
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")
    head = MtpModel(model, 1).eval()
    weights = {name.replace("shared_head.norm", "post_norm"): tensor for name, tensor in own.items()}
    weights |= {f"mtp_block.{name}": tensor for name, tensor in longer.model.layers[-1].state_dict().items()}
    head.layers[0].load_state_dict(weights)
    return model, head


@torch.no_grad()
def expected_logits(model, head, text, depth):
    """The last `depth` tokens are drafts, behind which the head's own states stand in for the model's."""
    tokens = torch.tensor([text])
    states = model.model(tokens[:, : len(text) - depth - 1], use_cache=False).last_hidden_state
    for stop in range(len(text) - depth, len(text) + 1):
        own = head.forward_layer(0, states, torch.arange(1, stop)[None], None, input_ids=tokens[:, 1:stop])
        states = torch.cat((states, own[:, -1:]), dim=1)
    return head.shared_head(own[0, -1])


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("deepseek_v3", TIGHT),
        ("deepseek_v3", {"batch_size": 2, "use_hpu_graphs": True}),
        ("glm4_moe", {"batch_size": 2, "bucket_size": 8, "prefill_chunk": 8}),
        ("glm4_moe", TIGHT | {"use_hpu_graphs": True}),
    ],
    ids=str,
)
def test_drafts_are_those_of_transformers(tmp_path, model_type, options):
    model, head = references(tmp_path, *save_with_head(tmp_path, model_type))
    generator = Generator.from_pretrained(tmp_path, use_mtp=True, num_assistant_tokens=3, **CONSTANT, **options)
    drafts, [first] = record_drafts(generator), random_prompts([14], 6)
    branches = [[*first[:common], (first[common] + 1) % 6, 5] for common in (5, 8, 9)]
    check_prompts(generator, model, [first, [4]], 3)
    cached = [each.cached_tokens for each in check_prompts(generator, model, branches, 13)]
    for text, depth, logits in drafts()[::2]:
        torch.testing.assert_close(logits, expected_logits(model, head, text, depth), atol=TOLERANCE, rtol=0)
    stats, is_paged = generator.session.stats(), "page_size" in options
    assert 0 < stats.accepted < stats.drafted
    assert (cached, bool(stats.preempted)) == ([5, 8, 9] if is_paged else [0, 0, 0], is_paged)


def test_its_pages_move_with_the_models_on_a_card(tmp_path, monkeypatch):
    monkeypatch.setattr(CpuDevice, "builds_per_shape", True)
    model, head = references(tmp_path, *save_with_head(tmp_path, "glm4_moe"))
    options = TIGHT | {"cache_tokens": 400}
    generator = Generator.from_pretrained(tmp_path, use_mtp=True, num_assistant_tokens=3, **CONSTANT, **options)
    drafts, (first, other) = record_drafts(generator), random_prompts([14, 40], 6)
    for prompts in ([first], [other], [first[:9], first, [4]]):
        check_prompts(generator, model, prompts, 6)
    assert generator.engine.runner.pools[0].placement.places(list(range(40))) != list(range(40))
    for text, depth, logits in drafts()[::2]:
        torch.testing.assert_close(logits, expected_logits(model, head, text, depth), atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("window", [4, 5])
def test_a_model_with_a_pool_for_windowed_layers_drafts_and_reuses_prefixes(tmp_path, monkeypatch, window):
    monkeypatch.setattr(CpuDevice, "builds_per_shape", True)
    save_with_head(tmp_path, "qwen2", sliding_window=window)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    options = TIGHT | {"cache_tokens": 400}
    generator = Generator.from_pretrained(tmp_path, use_mtp=True, num_assistant_tokens=3, **CONSTANT, **options)
    [prompt] = random_prompts([15], 6)
    check_prompts(generator, model, [prompt], 1)
    [branch] = check_prompts(generator, model, [[*prompt[:14], (prompt[14] + 1) % 6]], 12)
    assert branch.cached_tokens == 14 and len(generator.engine.runner.pools) == 2


def test_mixed_traffic_gets_the_same_answers(tmp_path):
    save_with_head(tmp_path, "glm4_moe")
    expected_tokens, expected_numbers = mixed_traffic(Generator.from_pretrained(tmp_path, batch_size=4))
    generator = Generator.from_pretrained(tmp_path, use_mtp=True, **CONSTANT, **TIGHT | {"cache_tokens": 72})
    assert mixed_traffic(generator) == (expected_tokens, pytest.approx(expected_numbers, abs=TOLERANCE))
    assert generator.session.stats().accepted


@pytest.mark.parametrize("layers", ["012", "01"], ids=["with the head", "but for the head"])
def test_a_checkpoint_in_fp8_blocks_drafts_as_its_widened_copy_does(tmp_path, layers):
    sizes = {"intermediate_size": 32, "moe_intermediate_size": 16, "qk_nope_head_dim": 12, "v_head_dim": 8}
    folders = tmp_path / "widened", tmp_path / "fp8"
    for folder in folders:
        save_with_head(folder, "deepseek_v3", **sizes)
    widened = load_file(folders[0] / "model.safetensors")
    small = dict(widened)
    for name in [name for name in widened if "_proj" in name and "eh_" not in name and name.split(".")[2] in layers]:
        rows, columns = widened[name].shape
        scales = torch.rand(-(-rows // 8), -(-columns // 8)) / 100 + 0.01
        spread = scales.repeat_interleave(8, 0).repeat_interleave(8, 1)[:rows, :columns]
        small[name], small[f"{name}_scale_inv"] = (widened[name] / spread).to(torch.float8_e4m3fn), scales
        widened[name] = small[name].float() * spread
    config = json.loads((folders[1] / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}
    (folders[1] / "config.json").write_text(json.dumps(config))
    logits = []
    for folder, tensors in zip(folders, (widened, small), strict=True):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        generator = Generator.from_pretrained(folder, use_mtp=True, **CONSTANT)
        drafts = record_drafts(generator)
        generator.generate(random_prompts([9], 6), SamplingParams(max_new_tokens=8, ignore_eos=True))
        logits.append(torch.stack([each for *_, each in drafts()]))
    torch.testing.assert_close(*logits, atol=TOLERANCE, rtol=0)


def test_a_config_that_has_no_head_is_refused(tmp_path):
    save_with_head(tmp_path, "deepseek_v3")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 0}))
    with pytest.raises(InputError, match="num_nextn_predict_layers=0"):
        Generator.from_pretrained(tmp_path, use_mtp=True)
