"""FP8 with other kinds of layer, and with drafts. On a stand-in Gaudi2 in lazy mode, after lazy.py."""

from pathlib import Path

import habana_frameworks.torch.core  # noqa: F401
from fp8 import workflow
from fp8.workflow import E4M3, PARAMS, PROMPTS, measure, scratch_folder
from gaudi_standin import stats

from optimum_gen import SamplingParams
from optimum_gen.cache.specs import PerToken
from support.checker import tiny_model
from support.drafts import CONSTANT, pair, save_with_head
from support.plain import Generator

GRAPHS = {"device": "hpu", "use_hpu_graphs": True}
LATENT, SINKS, DELTA_NET, MAMBA = "deepseek_v3", "gpt_oss", "qwen3_next", "granitemoehybrid"


@scratch_folder()
def case_pages_hold_tokens_in_float8_and_states_in_float32_with_no_new_shape():
    options = GRAPHS | {"page_size": 4, "max_length": 16}
    for model_type in (LATENT, SINKS, DELTA_NET):
        model = tiny_model(model_type)
        measure(model, **GRAPHS)
        generator = Generator(model, quant_config="maxabs_quant", **options)
        generator.warm_up(PROMPTS[2:], PARAMS)
        with stats.counting() as added:
            first, again = (generator.generate(PROMPTS[2:], PARAMS) for _ in range(2))
        assert first == again and added["graphs"] == added["cpu_fallbacks"] == 0, (model_type, added)
        decoder = generator.engine.decoder
        for kind, buffers in zip(decoder.architecture.layers, generator.engine.runner.buffers, strict=True):
            for spec, buffer in zip(kind.state.buffers(decoder.shard), buffers, strict=True):
                assert (buffer.dtype == E4M3) == isinstance(spec, PerToken), model_type


@scratch_folder()
def case_padding_does_not_enter_a_recurrent_layers_measurements():
    workflow.check_measurements_ignore_padding(tiny_model(MAMBA), device="hpu")


@scratch_folder()
def case_a_latent_model_is_saved_with_its_expansion():
    measure(tiny_model(LATENT), device="hpu")
    workflow.check_saved(tiny_model(LATENT), "maxabs_quant", "", device="hpu")


@scratch_folder()
def case_drafts_stay_in_high_precision_and_change_no_token():
    prompts, params = [[1, 2, 3, 4, 5, 0]], SamplingParams(max_new_tokens=6, ignore_eos=True)
    model, draft = pair()
    model.save_pretrained("plain")
    save_with_head(Path("headed"), LATENT)
    for folder, drafting in (("plain", {"assistant_model": draft}), ("headed", {"use_mtp": True})):
        options = GRAPHS | CONSTANT | drafting
        measuring = Generator.from_pretrained(folder, quant_config="maxabs_measure", **options)
        measuring.generate(prompts, params)
        measuring.save_measurements()
        alone, helped = (
            Generator.from_pretrained(folder, quant_config="maxabs_quant", **each) for each in (GRAPHS, options)
        )
        assert helped.generate(prompts, params)[0].token_ids == alone.generate(prompts, params)[0].token_ids
        assert not measuring.session.stats().drafted and helped.session.stats().drafted
