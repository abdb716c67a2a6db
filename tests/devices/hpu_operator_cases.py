"""Fused operators that are planted wrong. Runs on the stand-in, in a child process, in lazy mode and in eager mode."""

import contextlib
import tempfile
from pathlib import Path
from unittest import mock

import torch
from gaudi_standin import stats

from optimum_gen import SamplingParams
from optimum_gen.devices.hpu import kernels, operators, proofs, quantized
from optimum_gen.diagnostics import self_check
from optimum_gen.diagnostics.quantized import WIDTHS, write_random
from optimum_gen.diagnostics.tiny import tiny_config
from support.checker import check_prompts, random_prompts, tiny_model
from support.plain import Generator

FAST = {"device": "hpu", "use_hpu_graphs": True}
NORM, ROTATE, ATTEND = kernels.FusedRMSNorm.apply, kernels.apply_rotary_pos_emb, kernels.FusedSDPA.apply


@contextlib.contextmanager
def planted(owner, name, wrong):
    """Yields the notices."""
    operators.PASSED.clear()
    with mock.patch.object(owner, name, wrong), mock.patch.object(operators.logger, "warning") as notices:
        yield notices


def norm_without_epsilon(hidden, weight, _eps):
    return NORM(hidden, weight, 0.0)


def rotary_backwards(heads, cos, sin, *rest):
    return ROTATE(heads, cos, -sin, *rest)


def attention_without_mask(query, key, value, _mask, *rest):
    return ATTEND(query, key, value, None, *rest)


def case_wrong_kernels_are_caught_at_load_and_the_answer_stays_right():
    model, prompts = tiny_model("llama"), random_prompts([5])
    with (
        planted(kernels.FusedRMSNorm, "apply", norm_without_epsilon),
        planted(kernels, "apply_rotary_pos_emb", rotary_backwards),
        planted(kernels.FusedSDPA, "apply", attention_without_mask) as notices,
    ):
        generator = Generator(model, **FAST, use_flash_attention=True)
        generator.warm_up(prompts, SamplingParams(max_new_tokens=3, ignore_eos=True))
        with stats.counting() as added:
            check_prompts(generator, model, prompts, 3)
    assert sorted(call.args[1] for call in notices.call_args_list) == [kernels.NORM, kernels.ATTENTION, kernels.ROTARY]
    assert added["graphs"] == added["compilations"] == added["cpu_fallbacks"] == 0, added


def case_an_operator_that_raises_or_gives_nan_is_caught_and_fails_the_check():
    def refuses(*_):
        raise RuntimeError("no kernel for this width")

    path = self_check.Path("any", "llama", {})
    with planted(kernels.FusedRMSNorm, "apply", refuses):
        assert "FusedRMSNorm raises RuntimeError (no kernel" in self_check.run_path(path, "hpu").error
    with planted(kernels.FusedRMSNorm, "apply", lambda hidden, *_: hidden * torch.nan):
        assert "FusedRMSNorm differs" in self_check.run_path(path, "hpu").error


def case_right_operators_pass_in_both_dtypes_and_are_compared_once():
    for model_type in ("gemma3_text", "deepseek_v3", "gpt_oss"):
        for dtype in ("float32", "bfloat16"):
            options = {"device": "hpu", "dtype": dtype, "use_flash_attention": True}
            assert not Generator(tiny_model(model_type), **options).device.failed_operators(), (model_type, dtype)
    assert {kernels.NORM, kernels.ROTARY, kernels.ATTENTION} <= {name for name, _ in operators.PASSED}
    with mock.patch.object(operators.Operators, "_fault", side_effect=AssertionError):
        Generator(tiny_model(model_type), **options)


def case_wrong_quantized_products_are_caught_at_load():
    def transposed_pairs(layer, hidden):
        return rightly(layer, hidden.unflatten(-1, (-1, 2)).flip(-1).flatten(-2))

    rightly, tokens = quantized.GaudiLinear.forward, [[5, 6, 7]]
    config = tiny_config("llama", **WIDTHS, head_dim=64, num_hidden_layers=1, tie_word_embeddings=False)
    for layout, name in (("GPTQ", proofs.FOUR_BIT_PRODUCT), ("FP8 blocks", proofs.FP8_PRODUCT)):
        with tempfile.TemporaryDirectory() as folder:
            write_random(Path(folder), layout, config)
            assert not Generator.from_pretrained(folder, dtype="bfloat16", **FAST).device.failed_operators()
            with planted(quantized.GaudiLinear, "forward", transposed_pairs):
                on_card = Generator.from_pretrained(folder, dtype="bfloat16", **FAST)
            on_cpu = Generator.from_pretrained(folder, device="cpu", dtype="float32")
            assert list(on_card.device.failed_operators()) == [name]
            assert not any(isinstance(module, quantized.GaudiLinear) for module in on_card.model.modules())
            torch.testing.assert_close(
                on_card.model(tokens).logits.cpu(), on_cpu.model(tokens).logits, atol=0.35, rtol=0
            )
