"""Compiled graphs and fused prompts. Runs on the stand-in in eager mode, in a child process."""

from collections import Counter

import torch
from gaudi_standin import stats
from torch._dynamo.utils import counters

from optimum_gen import SamplingParams
from support.adapters import check_mixed, mixed_job, with_adapters
from support.checker import check_prompts, plain_greedy, random_prompts, tiny_model
from support.plain import Generator

[PROMPT] = random_prompts([21])


def case_windows_alibi_experts_and_sampling_compile_without_a_break():
    for family in ("mixtral", "bloom"):
        torch._dynamo.reset()
        counters.clear()
        generator = Generator(tiny_model(family), torch_compile=True)
        generator.generate([PROMPT], SamplingParams(max_new_tokens=1, do_sample=family == "bloom"))
        assert counters["stats"]["unique_graphs"] and not counters["graph_break"], (family, counters["graph_break"])


def case_pages_with_a_window_or_alibi_compile_without_a_break():
    for family in ("mistral", "bloom"):
        torch._dynamo.reset()
        counters.clear()
        generator = Generator(tiny_model(family), torch_compile=True, page_size=4, max_length=32)
        generator.warm_up([PROMPT], SamplingParams(max_new_tokens=3))
        with stats.counting() as added:
            check_prompts(generator, tiny_model(family), [PROMPT], 3)
            [branch] = check_prompts(generator, tiny_model(family), [[*PROMPT[:6], *PROMPT[:15]]], 3)
        assert branch.cached_tokens == 6
        assert added["compilations"] == added["cpu_fallbacks"] == added["view_writes"] == 0, added
        assert counters["stats"]["unique_graphs"] and not counters["graph_break"], (family, counters["graph_break"])


def attention_calls(family, **options):
    """The kinds of attention module that a prompt runs, and those that it and its decode steps run."""
    model, calls, kinds = tiny_model(family), Counter(), []
    generator = Generator(model, **options)
    for module in generator.model.modules():
        if (kind := type(module).__name__) in ("Matmul", "ModuleFusedSDPA"):
            module.register_forward_hook(lambda *_, kind=kind: calls.update([kind]))
    for count in (1, 4):
        [completion] = generator.generate([PROMPT], SamplingParams(max_new_tokens=count))
        assert completion.token_ids == plain_greedy(model, PROMPT, count)
        kinds.append(set(calls))
    return kinds


def case_prompts_are_fused_unless_that_is_unwanted_or_impossible():
    fused, plain = {"ModuleFusedSDPA"}, {"Matmul"}
    assert attention_calls("llama") == attention_calls("bloom") == [fused, fused | plain]
    assert attention_calls("llama", use_flash_attention=True) == [fused, fused]
    assert attention_calls("llama", use_flash_attention=False) == [plain, plain]
    assert attention_calls("llama", attn_softmax_bf16=True) == [plain, plain]
    assert attention_calls("llama", device="cpu") == [plain, plain]
    assert attention_calls("gemma2") == [plain, plain]  # it caps its scores


def case_one_compiled_layer_serves_adapters_that_differ_by_layer():
    torch._dynamo.reset()
    generator, references = with_adapters(tiny_model("llama", num_hidden_layers=3), torch_compile=True)
    counters.clear()  # loading compiles the proofs of the fused operators
    with stats.counting() as added:
        check_mixed(generator, references, mixed_job(references, (5, 5, 5), 3))
    assert not counters["graph_break"] and not added["cpu_fallbacks"], (counters["graph_break"], added)
    assert counters["stats"]["unique_graphs"] == 3 * generator.graphs_built  # the start, a layer and the end
