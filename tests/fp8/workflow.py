"""The FP8 workflow, and the checks that hold on every device. It runs in the working directory."""

import contextlib
import json
import logging
import os
import shutil
import tempfile
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path

import torch
from pytest import approx, raises

from optimum_gen import InputError, SamplingParams
from optimum_gen.diagnostics.verify import record_logits
from optimum_gen.fp8.comparison import Probe
from optimum_gen.options import Options
from optimum_gen.startup.local import open_run
from support.adapters import with_adapters
from support.checker import plain_greedy, plain_logits, random_prompts, tiny_model
from support.plain import PLAIN, Generator

E4M3 = torch.float8_e4m3fn
PROMPTS = random_prompts([21, 5, 9])
PARAMS = SamplingParams(max_new_tokens=3, ignore_eos=True)
MEASUREMENTS = Path("hqt_output/measure_hooks_maxabs.json")
# E4M3 keeps three bits, so one rounded operand is off by about 2.7%. A fused op rounds up to five.
MODULE_ERROR = 0.15


@contextlib.contextmanager
def scratch_folder():
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)


@contextlib.contextmanager
def notices():
    """Yields a function that gives the warnings so far, as one text."""
    handler, logger = BufferingHandler(10**6), logging.getLogger("optimum_gen")
    logger.addHandler(handler)
    try:
        yield lambda: "\n".join(record.getMessage() for record in handler.buffer)
    finally:
        logger.removeHandler(handler)


def config(mode="QUANTIZE", **settings):
    Path("config.json").write_text(json.dumps({"mode": mode, **settings}))
    return "config.json"


def measure(model, prompts=PROMPTS, params=PARAMS, quant_config="maxabs_measure", **options):
    """Returns the new tokens."""
    generator = Generator(model, quant_config=quant_config, **options)
    completions = generator.generate(prompts, params)
    generator.save_measurements()
    return [completion.token_ids for completion in completions]


def nodes(file=MEASUREMENTS):
    return json.loads(Path(file).read_text())["Nodes"]


def edit_nodes(change):
    stored = json.loads(MEASUREMENTS.read_text())
    change(stored["Nodes"])
    MEASUREMENTS.write_text(json.dumps(stored))


def inputs(file=MEASUREMENTS):
    return {(path, at): value for path, node in nodes(file).items() for at, [[value]] in enumerate(node["inputs"])}


def linear_dtypes(generator):
    modules = generator.model.named_modules()
    return {path: module.weight.dtype for path, module in modules if hasattr(module, "in_features")}


def quantized_linears(generator):
    return {path for path, dtype in linear_dtypes(generator).items() if dtype.itemsize == 1}


def quantized_parts(generator):
    """The kinds of module that are quantized, by the last part of their paths."""
    modules = generator.model.named_modules()
    return {path.rpartition(".")[2] for path, module in modules if type(module).__name__.startswith("Patched")}


def check_quantized(model, quant_config="maxabs_quant", most_error=MODULE_ERROR, **options):
    """Each module is near its high-precision self, and the engine's steps agree with one pass over the text."""
    startup = open_run(
        Options.from_keywords({"dtype": model.dtype, "quant_config": quant_config, **PLAIN, **options}), model
    )
    generator = Generator.from_startup(startup)
    same_attention = {"use_flash_attention": generator.device.options.use_flash_attention}
    paths, plain = startup.fp8.chosen, Generator(model, quant_config="", **options | same_attention)
    errors = Probe(plain.engine.decoder, paths, PROMPTS[0]).errors(generator.engine.decoder, paths)
    assert 0.005 < min(errors.values()) <= max(errors.values()) < most_error, errors

    [completion] = generator.generate(PROMPTS[:1], PARAMS)
    text = [PROMPTS[0] + completion.token_ids[:-1]]
    logits, expected = (each.model(text).logits[0].cpu() for each in (generator, plain))
    assert torch.cosine_similarity(logits, expected).mean() > 1 - most_error
    likeliest = logits[len(PROMPTS[0]) - 1 :].topk(3).indices.tolist()  # a last bit can flip an FP8 rounding
    assert all(token in best for token, best in zip(completion.token_ids, likeliest, strict=True))
    return generator


def check_family(model_type, variant, **options):
    model = tiny_model(model_type, variant)
    tokens = measure(model, **options)
    assert tokens[1] == plain_greedy(model, PROMPTS[1], len(tokens[1]))
    generator = check_quantized(model, **options)
    left = linear_dtypes(generator).keys() - quantized_linears(generator)
    precise = (".gate", ".shared_expert_gate", "_proj_a", "_proj_b", "_proj_ba", ".indexer.weights_proj")
    assert all(path.endswith(precise) or ".experts." in path for path in left), left
    if generator.engine.decoder.architecture.mixture:
        assert any(".experts." in path for path in quantized_linears(generator))
        assert any(path.endswith(".gate") for path in left)
    return generator


def check_measurements_ignore_padding(model, **options):
    """Against a token a step, which needs no padding. A stop comes early, and warm-up runs first."""
    prompts = random_prompts([3, 13, 5])
    params = SamplingParams(max_new_tokens=12)
    stop = plain_greedy(model, prompts[0], 2)[-1]
    model.generation_config.eos_token_id, before = stop, model.generation_config.eos_token_id
    try:
        tokens = measure(model, prompts, params, **options)
        head = {("lm_head", 0): inputs()["lm_head", 0]}  # it sees each step's last token, so more in smaller steps
        measure(model, prompts, params, prefill_chunk=1, **options)
        expected = inputs() | head
        padded = {"batch_size": 4, "bucket_size": 32, "bucket_internal": True, "flash_attention_causal_mask": True}
        generator = Generator(model, quant_config="maxabs_measure", **options | padded)
        generator.warm_up(prompts, params)
        assert [each.token_ids for each in generator.generate(prompts, params)] == tokens
        generator.save_measurements()
    finally:
        model.generation_config.eos_token_id = before
    assert len(tokens[0]) <= 2
    assert inputs().keys() == expected.keys()
    for key, value in inputs().items():
        assert value == approx(expected[key], rel=1e-4), (key, value, expected[key])


def check_unreached_experts(**options):
    """Only the experts that one token chose are quantized, and the others still count."""
    model = tiny_model("mixtral")
    measure(model, [[7]], SamplingParams(max_new_tokens=1), **options)
    with notices() as logged:
        generator = Generator(model, quant_config="maxabs_quant", **options)
    assert "measuring never reached them (measure on more text): expert x4" in logged()
    plain = Generator(model, quant_config="", count_expert_load=True, **options)
    plain.generate([[7]], SamplingParams(max_new_tokens=1))
    loads = plain.engine.decoder.expert_load()
    assert any(load[0] == 0 or load[1] == 0 for load in loads.values()), "the experts would need no renumbering"
    for path, dtype in linear_dtypes(generator).items():
        if ".experts." in path:
            _, _, layer, _, _, expert, _ = path.split(".")
            assert (dtype == E4M3) == (loads[int(layer)][int(expert)] > 0), path
    blocks = [f"model.layers.{layer}.block_sparse_moe" for layer in loads]
    errors = Probe(plain.engine.decoder, blocks, PROMPTS[0]).errors(generator.engine.decoder, blocks)
    assert max(errors.values()) < MODULE_ERROR, errors


def check_adapters(**options):
    """Over FP8 weights, the base model is as it was, and each adapter is nearest to its own reference."""
    model, params = tiny_model("llama"), SamplingParams(max_new_tokens=1)
    generator, references = with_adapters(model, quant_config="unit_scale_quant", **options)
    assert "model.layers.1.mlp.up_proj.base" in quantized_linears(generator)
    requests = generator.processor.requests(PROMPTS[1:2] * 3, [replace(params, adapter=name) for name in references])
    logits = torch.cat([each.logits for each in record_logits(generator, requests)])
    expected = torch.cat([plain_logits(each, PROMPTS[1], [0]) for each in references.values()])
    assert torch.cdist(logits, expected).argmin(1).tolist() == [0, 1, 2]
    assert torch.cosine_similarity(logits, expected).min() > 1 - MODULE_ERROR
    plain = Generator(model, quant_config="unit_scale_quant", batch_size=3, **options)
    alone = record_logits(plain, plain.processor.requests(PROMPTS[1:2] * 3, params))[0].logits
    torch.testing.assert_close(logits[:1], alone)


def check_saved(model, quant_config, saved_config, **options):
    """The folder holds all that is needed. Without Neural Compressor it is an ordinary FP8 checkpoint."""
    saving = {"save_quantized_model_with_inc": True, "saved_model_path": "saved", "quant_config": quant_config}
    first = Generator(model, **saving, **options)
    expected = first.model(PROMPTS[:1]).logits.cpu()
    with raises(InputError, match="exists already"):
        Generator(model, **saving, **options)
    with tempfile.TemporaryDirectory() as elsewhere:
        folder = shutil.move("saved", elsewhere)
        with scratch_folder():
            named = {"quant_config": os.path.join(folder, saved_config)} if saved_config else {}
            again = Generator.from_pretrained(folder, **named, **options)
        assert linear_dtypes(again) == linear_dtypes(first) and quantized_parts(again) == quantized_parts(first)
        assert torch.equal(again.model(PROMPTS[:1]).logits.cpu(), expected)
        ordinary = Generator.from_pretrained(folder, quant_config="", **options).model(PROMPTS[:1]).logits.cpu()
    assert torch.cosine_similarity(ordinary[0], expected[0]).mean() > 1 - MODULE_ERROR
