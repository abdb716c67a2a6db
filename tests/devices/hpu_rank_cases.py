"""HPU graphs with collectives in them. Runs on the stand-in, in a child process for each of two ranks."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from optimum_gen import InputError, SamplingParams
from optimum_gen.devices import open_device
from optimum_gen.options import Options
from support.plain import Generator

FAST = {"use_hpu_graphs": True, "parallel_strategy": "tp"}
open_device(Options(**FAST))  # before torch is imported, as a command does it

import habana_frameworks.torch.distributed.hccl  # noqa: E402, F401
import torch.distributed as dist  # noqa: E402
from gaudi_standin import stats  # noqa: E402

from optimum_gen.devices.hpu import kernels, operators  # noqa: E402
from optimum_gen.parallel.group import Group  # noqa: E402
from optimum_gen.startup.local import open_run  # noqa: E402
from support.adapters import check_mixed, with_adapters  # noqa: E402
from support.checker import check_pages, check_prompts, plain_greedy, random_prompts, tiny_model  # noqa: E402
from support.constrained import PROMPT, hot, model_and_tokenizer  # noqa: E402
from support.planned import check_server_memory  # noqa: E402
from support.quantized import dequantized, write  # noqa: E402
from support.traffic import interrupted  # noqa: E402

dist.init_process_group("hccl", os.environ["INIT_METHOD"], rank=int(os.environ["RANK"]), world_size=2)
GREEDY = SamplingParams(max_new_tokens=3, ignore_eos=True)


def case_a_layer_is_cut_only_before_its_two_sums():
    def cuts(layers):
        generator = Generator(tiny_model("llama", num_hidden_layers=layers), **FAST)
        with stats.counting() as added:
            generator.generate([[5, 6]], SamplingParams(max_new_tokens=1))
        return added["mark_steps"]

    assert cuts(2) - cuts(1) == 2


def case_an_operator_that_is_wrong_on_one_rank_is_turned_off_on_both():
    def attend(*arguments, rightly=kernels.FusedSDPA.apply):
        return rightly(*arguments) * (1 + dist.get_rank())

    model, [prompt] = tiny_model("llama"), random_prompts([5])
    operators.PASSED.clear()
    with mock.patch.object(kernels.FusedSDPA, "apply", attend):
        generator = Generator(model, **FAST)
        [completion] = generator.generate([prompt], GREEDY)
    assert list(generator.device.failed_operators()) == [kernels.ATTENTION]
    assert completion.token_ids == plain_greedy(model, prompt, 3)


def case_wide_prompt_steps_run_uncaptured():
    model = tiny_model("llama", max_position_embeddings=512)
    for length, graphs in ((256, 2), (257, 1)):
        [prompt] = random_prompts([length])
        with stats.counting() as added:
            [completion] = Generator(model, **FAST).generate([prompt], GREEDY)
        assert (added["graphs"], completion.token_ids) == (graphs, plain_greedy(model, prompt, 3))


def case_a_warm_servers_memory_is_within_the_plan():
    model = tiny_model("llama", max_position_embeddings=512)
    kept, planned = check_server_memory(model, ranks=2, max_length=320, **FAST)
    assert kept > planned / 2, "the plan is not far above"
    kept, planned = check_server_memory(model, ranks=2, max_length=128, page_size=32, **FAST)
    assert kept > planned / 2


def case_sampling_and_beams_broadcast_after_a_cut():
    model, prompts = tiny_model("llama"), random_prompts([5])
    alone = Generator.from_startup(open_run(Options(device="cpu", use_hpu_graphs=False), model, group=Group()))
    for settings in ({"do_sample": True, "seed": 1}, {"num_beams": 2}):
        params = SamplingParams(max_new_tokens=4, **settings)
        [completion] = Generator(model, **FAST).generate(prompts, params)
        assert completion.token_ids == alone.generate(prompts, params)[0].token_ids


def case_a_follower_needs_no_grammar_and_agrees_on_a_failure():
    each = [SamplingParams(regex="[ab]{4}"), hot(0, regex="a", min_new_tokens=2), hot(1, regex="x+", logit_bias={2: 9})]
    generator = Generator(*model_and_tokenizer(), batch_size=2, **FAST)
    session, outputs, step = generator.session, [], generator.engine.step

    def recorded_step():
        outputs.extend(own := step())
        return own

    generator.engine.step = recorded_step
    if generator.group.rank == 0:
        with session.leading():
            list(session.run(generator.processor.requests([PROMPT] * 3, each)))
    else:
        session.follow()
    first, second = generator.group.gather([(one.id, one.token_ids, bool(one.error)) for one in outputs])
    last = sorted((one for one in outputs if one.is_last), key=lambda one: one.id)
    assert first == second and [bool(one.error) for one in last] == [False, True, False]
    assert set(last[0].result[0].text) <= set("ab")


def case_a_follower_preempts_as_its_leader_does():
    model, prompts = tiny_model("llama"), random_prompts([9, 3, 6])
    generator = Generator(model, batch_size=2, page_size=32, max_length=32, **FAST)
    session, processor = generator.session, generator.processor
    if generator.group.rank == 0:
        requests = processor.requests(prompts, GREEDY.updated(max_new_tokens=10))
        with session.leading():
            tokens = interrupted(session, requests, processor.request([5], GREEDY))
        assert tokens == [plain_greedy(model, prompt, 10) for prompt in prompts]
    else:
        session.follow()
    first, second = generator.group.gather(session.stats())
    assert first == second and first.preempted


def case_a_grammar_that_one_rank_refuses_is_refused_by_all():
    generator = Generator(*model_and_tokenizer(), **FAST)

    def too_slow(params):
        raise InputError("It takes too long.")

    for refusing_rank in range(generator.group.size):
        with pytest.MonkeyPatch.context() as patch:
            if generator.group.rank == refusing_rank:
                patch.setattr(generator.processor.grammars, "compile", too_slow)
            for call in (generator.generate, generator.stream, generator.warm_up):
                with pytest.raises(InputError, match="too long"):
                    call("Hi", SamplingParams(regex="ab"))
    assert generator.generate([PROMPT], SamplingParams(regex="ab"))[0].text == "ab"


def case_pages_match_transformers():
    with stats.counting() as added:
        assert check_pages("falcon", "alibi", dtype="float32", **FAST).group.size == 2
    assert added["collectives"] > added["replays"] > 0 == added["cpu_fallbacks"], added


def case_adapters_are_split_with_their_layers_and_add_no_collective():
    for model in (tiny_model("llama"), tiny_model("gpt2")):
        generator, references = with_adapters(model, dtype="float32", **FAST)
        check_mixed(generator, references)
    counts = []
    for each, name in ((generator, "wide"), (Generator(model, dtype="float32", batch_size=3, **FAST), None)):
        each.generate([[5, 6]], GREEDY)
        with stats.counting() as added:
            each.generate([[5, 6]], SamplingParams(max_new_tokens=3, ignore_eos=True, adapter=name))
        counts.append(added["collectives"])
    assert counts[0] == counts[1] > 0


def case_quantized_experts_are_gathered_on_each_rank():
    [prompt] = random_prompts([9])
    for layout, model_type, strategy in (("MXFP4", "gpt_oss", "tp"), ("GPTQ", "mixtral", "ep")):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), layout, model_type, num_local_experts=8, intermediate_size=128, num_hidden_layers=1)
            generator = Generator.from_pretrained(folder, dtype="float32", **FAST | {"parallel_strategy": strategy})
            check_prompts(generator, dequantized(folder), [prompt], 3)
