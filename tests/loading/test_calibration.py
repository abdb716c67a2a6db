import pytest
import torch

from optimum_gen.diagnostics import prose
from optimum_gen.diagnostics.tiny import tiny_model
from optimum_gen.errors import InputError
from optimum_gen.loading.error_feedback import measure_correlations, round_with_feedback
from optimum_gen.loading.quantizing import save_quantized
from optimum_gen.loading.recipe import Recipe
from optimum_gen.loading.rounding import round_weight
from optimum_gen.loading.source import Source
from optimum_gen.model.registry import built_in_types, model_types
from support.checker import check_generator
from support.plain import Generator

BUILT_IN = [name for name in built_in_types() if name in model_types()]  # those that this transformers has
ROWS = torch.randint(3, 100, (8, 32), generator=torch.Generator().manual_seed(0))


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("group", "symmetric"), [(32, False), (64, False), (32, True)])
def test_error_feedback_beats_plain_rounding_on_inputs_that_it_did_not_see(seed, group, symmetric):
    torch.manual_seed(seed)
    weight, mixing = torch.randn(24, 192), torch.randn(16, 192)
    seen, unseen = (torch.randn(2, 1000, 16) @ mixing + torch.randn(2, 1000, 192)) * torch.rand(192).square()
    seen[0] *= 1e4  # as a text's first token can be
    calibrated = round_with_feedback(weight, measure_correlations(seen), group, symmetric)
    plain = round_weight(weight, "int4", group=group, symmetric=symmetric)
    errors = [
        relative_error(unseen @ each.dequantize(torch.float32).T, unseen @ weight.T) for each in (calibrated, plain)
    ]
    assert errors[0] < 0.5 * errors[1]
    assert errors[1] < 0.12


def test_degenerate_inputs_and_weights_are_safe():
    assert measure_correlations(torch.zeros(5, 32)) is None
    assert measure_correlations(torch.full((5, 32), torch.nan)) is None
    torch.manual_seed(0)
    weight = torch.randn(8, 64)
    weight[0] = 0
    one_token = torch.cat([torch.randn(1, 32), torch.zeros(1, 32)], dim=1)
    rounded = round_with_feedback(weight, measure_correlations(one_token), 32, False).dequantize(torch.float32)
    assert not rounded[0].any()
    assert relative_error(rounded, weight) < 0.15


@pytest.mark.parametrize("model_type", BUILT_IN)
def test_every_family_is_calibrated(model_type, tmp_path):
    model, recipe = tiny_model(model_type), Recipe("int4", calibration=ROWS.tolist())
    if model_type == "gpt2":
        with pytest.raises(InputError, match="is stored transposed"):
            save_quantized(Source.from_model(model, None), recipe, tmp_path)
        return
    saved = save_quantized(Source.from_model(model, None), recipe, tmp_path)
    assert [path for path in saved.uncalibrated if ".experts." not in path] == []
    logits = Generator.from_pretrained(tmp_path, device="cpu").model(ROWS).logits
    assert 0 < relative_error(logits, Generator(model, None, device="cpu").model(ROWS).logits) < 0.7


def test_experts_that_no_token_chose_are_named_and_rounded(tmp_path):
    source = Source.from_model(tiny_model("mixtral", intermediate_size=64), None)
    saved = save_quantized(source, Recipe("int4", calibration=[[5]]), tmp_path)
    assert len(saved.uncalibrated) == source.config.num_hidden_layers * 2 * 3  # two idle experts, of three layers each
    assert Generator.from_pretrained(tmp_path, device="cpu").model(ROWS).logits.isfinite().all()


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_the_tuned_path_runs_what_calibration_saves(model_type, tmp_path):
    model = tiny_model(model_type, intermediate_size=96, tie_word_embeddings=True)
    save_quantized(Source.from_model(model, None), Recipe("int4", calibration=ROWS.tolist()), tmp_path)
    generator = Generator.from_pretrained(tmp_path, device="cpu", use_hpu_graphs=True)
    assert generator.device.is_tuned
    check_generator(generator, Source.from_pretrained(str(tmp_path)).load_plain_model(), (((7, 9), 3),))


def test_the_built_in_calibration_text_holds_none_of_the_scored_text():
    calibration = "".join("".join(window) for window in prose.calibration_windows(list, 64, 1000))
    scored = prose.scored_windows(list, 24, 200)
    assert len(calibration) > 60_000
    assert [window for window in map("".join, scored) if window in calibration] == []
