"""Models that fit only in FP8, and saved ones. On a stand-in Gaudi2 in lazy mode, after lazy.py."""

import shutil
from contextlib import contextmanager
from unittest import mock

import habana_frameworks.torch.core  # noqa: F401
import torch
from fp8 import workflow
from fp8.workflow import PARAMS, PROMPTS, check_saved, config, measure, notices, scratch_folder
from gaudi_standin import settings
from gaudi_standin.memory import pool
from pytest import raises

from optimum_gen.cli.comparing import free_last_model
from optimum_gen.errors import DeviceMemoryError
from support.checker import tiny_model
from support.plain import Generator

BF16 = {"device": "hpu", "use_hpu_graphs": True, "dtype": "bfloat16"}


@contextmanager
def empty_card(size):
    free_last_model()
    with mock.patch.multiple(pool, in_use=0, peak=0), mock.patch.object(settings, "MEMORY", int(size)):
        yield
        free_last_model()


@scratch_folder()
def case_a_model_that_fits_only_in_fp8_is_measured_and_runs():
    model, prompts = tiny_model("llama", num_hidden_layers=16, hidden_size=128, intermediate_size=256), [[5, 6, 7]]
    short = {"max_length": 8, **BF16}
    tokens, maxima = measure(model, prompts, **short), workflow.nodes()
    shutil.rmtree("hqt_output")
    with empty_card(1.3 * model.num_parameters()):  # at one byte a weight, and with the cache
        with raises(DeviceMemoryError, match="--disk_offload"):
            measure(model, prompts, **short)
        free_last_model()
        with notices() as logged:
            assert measure(model, prompts, disk_offload=True, **short) == tokens
        assert workflow.nodes() == maxima and "every step reads them again" in logged()
        free_last_model()
        with notices() as logged:
            generator = Generator(model, quant_config="maxabs_quant", disk_offload=True, **short)
            generator.generate(prompts, PARAMS)
        assert generator.graphs_built and pool.peak > model.num_parameters() and " need " not in logged()
        del generator


@scratch_folder()
def case_a_saved_model_gives_the_same_logits():
    model = tiny_model("llama", tie_word_embeddings=True)
    measure(model, **BF16)
    for method in ("maxabs_arbitrary", "act_maxabs_pow2_weights_pcs_opt_pow2"):
        check_saved(model, config(scale_method=method), "", **BF16)
    model = tiny_model("qwen2_moe")
    measure(model, [[7]], **BF16)  # which leaves some experts out
    check_saved(model, config(blocklist={"names": ["lm_head"]}), "", **BF16)


@scratch_folder()
def case_a_model_that_neural_compressor_saved_is_read():
    from neural_compressor.torch import quantization as inc

    from optimum_gen.fp8.compressor import _forget_modules

    for method in ("maxabs_arbitrary", "act_maxabs_pow2_weights_pcs_maxabs_pow2"):
        plain = tiny_model.__wrapped__("llama")
        measure(plain, device="hpu")
        file = config(scale_method=method, hp_dtype="FP32", dump_stats_path="hqt_output/measure", scale_format="const")
        theirs = inc.convert(tiny_model.__wrapped__("llama"), inc.FP8Config.from_json_file(file))
        _forget_modules()
        for path, module in theirs.named_modules():
            if hasattr(module, "scale_weight"):
                plain.get_submodule(path).weight.data = (module.weight.cpu().float() * module.scale_weight.cpu()).T
        inc.save(theirs, method, format="huggingface")
        logits = Generator.from_pretrained(method, device="hpu").model(PROMPTS[:1]).logits.cpu()
        torch.testing.assert_close(logits, plain(torch.tensor(PROMPTS[:1])).logits, atol=1e-4, rtol=0)
