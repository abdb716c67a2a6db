"""FP8 on a stand-in Gaudi2 in lazy mode, with HPU graphs."""

import contextlib
import gc
from pathlib import Path

import habana_frameworks.torch.core  # noqa: F401
import torch
from fp8 import workflow
from fp8.workflow import (
    E4M3,
    PARAMS,
    PROMPTS,
    check_quantized,
    config,
    measure,
    notices,
    quantized_parts,
    scratch_folder,
)
from gaudi_standin import stats

from optimum_gen.cache.specs import Latent
from optimum_gen.cli.main import main
from optimum_gen.diagnostics.tiny import tiny_variants
from support.checker import tiny_model
from support.checkpoints import save_tiny
from support.plain import Generator

GRAPHS = {"device": "hpu", "use_hpu_graphs": True}
FLASH = GRAPHS | {"use_flash_attention": True}
CACHE, PRODUCTS, FUSED = {"k_cache", "v_cache"}, {"matmul_qk", "matmul_av"}, {"fused_scaled_dot_product_attention"}


@scratch_folder()
def case_every_family_is_measured_and_quantized():
    seen, faults = set(), {}
    for model_type, variant in tiny_variants():
        try:
            generator = workflow.check_family(model_type, variant, **GRAPHS if model_type in seen else FLASH)
            parts = quantized_parts(generator)
            is_latent = isinstance(generator.engine.decoder.architecture.layers[0].state, Latent)
            assert parts >= ({"k_cache"} if is_latent else CACHE) and (parts >= PRODUCTS or parts >= FUSED)
        except Exception as error:
            faults[model_type, variant] = repr(error)
        seen.add(model_type)
    assert not faults, faults


@scratch_folder()
def case_measuring_changes_no_token_and_quantizing_keeps_no_bfloat16_copy():
    model, options = tiny_model("llama"), GRAPHS | {"dtype": "bfloat16"}
    plain = Generator(model, use_flash_attention=False, **options)
    expected = [each.token_ids for each in plain.generate(PROMPTS, PARAMS)]
    assert measure(model, **options) == expected

    def loaded(quant_config):
        gc.collect()
        gc.collect()
        before = torch.hpu.memory_allocated()
        generator = Generator(model, quant_config=quant_config, batch_size=2, **options)
        gc.collect()
        return generator, torch.hpu.memory_allocated() - before

    (_, plain_bytes), (generator, quantized_bytes) = loaded(""), loaded("maxabs_quant")
    assert set(workflow.linear_dtypes(generator).values()) == {E4M3}
    linear_weights = sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear))
    assert plain_bytes - quantized_bytes > 0.99 * linear_weights  # one byte a weight, less the scales

    generator.warm_up(PROMPTS, PARAMS)
    with stats.counting() as added:
        generator.generate(PROMPTS, PARAMS)
    assert (added["graphs"], added["cpu_fallbacks"], added["graph_view_writes"]) == (0, 0, 0) and added["replays"]
    assert {tensor.dtype for pair in generator.past_key_values for tensor in pair} == {E4M3}


@scratch_folder()
def case_measurements_agree_across_batch_sizes_and_buckets():
    workflow.check_measurements_ignore_padding(tiny_model("llama"), **GRAPHS)
    workflow.check_measurements_ignore_padding(tiny_model("mixtral"), **FLASH)


@scratch_folder()
def case_batches_buckets_and_graphs_do_not_change_quantized_tokens():
    model = tiny_model("llama")
    measure(model, **FLASH)
    settings = [{"use_hpu_graphs": False}, {"batch_size": 2, "bucket_size": 8, "flash_attention_causal_mask": True}]
    settings.append({"use_hpu_graphs": False, "bucket_size": 8})  # the float8 cache grows
    runs = [
        Generator(model, quant_config="maxabs_quant", **FLASH | each).generate(PROMPTS, PARAMS) for each in settings
    ]
    assert runs[0] == runs[1] == runs[2]


@scratch_folder()
def case_pages_hold_float8_and_are_shared_as_they_are():
    model, pages = tiny_model("llama"), {"page_size": 4, "batch_size": 2}
    for options in (GRAPHS, FLASH):
        measure(model, **options, **pages)
        generator = check_quantized(model, **options, **pages)
        assert quantized_parts(generator) >= PRODUCTS | (FUSED if options is FLASH else set())
        with stats.counting() as added:
            first, again = (generator.generate(PROMPTS, PARAMS) for _ in range(2))
        assert first == again and [each.cached_tokens for each in again] == [len(each) - 1 for each in PROMPTS]
        assert added["cpu_fallbacks"] == added["graph_view_writes"] == 0, added
        assert {buffer.dtype for pair in generator.engine.runner.buffers for buffer in pair} == {E4M3}


@scratch_folder()
def case_another_attention_path_stays_in_high_precision():
    model = tiny_model("llama")
    for measuring, quantizing, left in ((GRAPHS, FLASH, FUSED), (FLASH, GRAPHS, PRODUCTS)):
        measure(model, **measuring)
        with notices() as logged:
            parts = quantized_parts(check_quantized(model, **quantizing))
        assert parts >= CACHE and not parts & left
        assert all(f"{name} x2" in logged() for name in left)
        assert "lazy mode leaves out RUNTIME_SCALE_PATCHING=1" in logged()


@scratch_folder()
def case_expert_measurements_serve_the_fused_op_and_plain_layers_alike():
    model, block = tiny_model("mixtral"), "model.layers.0.block_sparse_moe"
    measure(model, **GRAPHS)
    fused = workflow.nodes()
    assert len(fused[block]["outputs"]) == 1 + 4
    with notices() as logged:
        assert "block_sparse_moe" not in quantized_parts(check_quantized(model, config(use_qdq=True), **GRAPHS))
    assert "With use_qdq, every expert runs on every token" in logged()

    def as_on_a_cpu(stored):
        for path in [path for path in stored if path.endswith("block_sparse_moe")]:
            node = stored.pop(path)
            for index, inner in enumerate(node["outputs"][1:]):
                for name, values in (("w1", node["inputs"]), ("w3", node["inputs"]), ("w2", [inner])):
                    stored[f"{path}.experts.{index}.{name}"]["inputs"] = values

    expected = Generator(model, quant_config="maxabs_quant_arbitrary", **GRAPHS).model(PROMPTS[:1]).logits.cpu()
    workflow.edit_nodes(as_on_a_cpu)
    with notices() as logged:
        generator = Generator(model, quant_config="maxabs_quant_arbitrary", **GRAPHS)
    assert "every expert" not in logged() and "RUNTIME_SCALE_PATCHING for a mixture of experts" in logged()
    assert "block_sparse_moe" in quantized_parts(generator)
    assert torch.equal(generator.model(PROMPTS[:1]).logits.cpu(), expected)


@scratch_folder()
def case_experts_that_were_never_reached_stay_in_high_precision():
    workflow.check_unreached_experts(**GRAPHS)


@scratch_folder()
def case_experts_keep_their_activation():
    for activation in ("relu", "gelu_new"):  # the fused op has only the first
        model = tiny_model("mixtral", hidden_act=activation)
        measure(model, **GRAPHS)
        assert ("block_sparse_moe" in quantized_parts(check_quantized(model, **GRAPHS))) == (activation == "relu")


@scratch_folder()
def case_the_other_configs_quantize():
    model, options = tiny_model("mixtral"), FLASH | {"dtype": "bfloat16"}
    measure(model, quant_config="maxabs_measure_include_outputs", **options)
    for name in ("pow2_quant", "unit_scale_quant", "weight_opt_quant", "act_maxabs_pow2_weights_pcs_opt_pow2_quant"):
        assert quantized_parts(check_quantized(model, name, **options)) >= CACHE | FUSED | {"block_sparse_moe"}, name
    assert not quantized_parts(check_quantized(model, "maxabs_quant_mixtral", **options)) & (CACHE | FUSED)
    assert quantized_parts(check_quantized(model, config(scale_format="const"), **options)) >= CACHE
    dynamic = {"dynamic_quantization": True, "scale_method": "maxabs_pcs_pow2", "dump_stats_path": "none/needed"}
    for settings in ({"fake_quant": True}, {"fp8_config": "E5M2"}, dynamic):
        with notices() as logged:
            generator = check_quantized(model, config(**settings), most_error=0.25, **options)
        assert "k_cache x2" in logged() and not quantized_parts(generator) & CACHE


@scratch_folder()
def case_calibrate_halves_the_cache():
    save_tiny("model", "mixtral")
    Path("texts.txt").write_text("One text to measure.\nAnd one to compare on.\n")
    with open("report", "w") as report, contextlib.redirect_stdout(report):
        assert (
            main(["calibrate", "model", "--prompt_file", "texts.txt", "--use_hpu_graphs", "--max_divergence=99"]) == 0
        )
    rows = {line[:24].strip(): line[24:].split() for line in Path("report").read_text().splitlines()}
    assert rows["KV cache (KiB a token)"] == ["0.125", "0.062", "-50.00%"]


@scratch_folder()
def case_adapters_mix_over_quantized_weights():
    workflow.check_adapters(device="hpu", use_hpu_graphs=True)
