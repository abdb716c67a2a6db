from collections import Counter

import pytest
import torch
from torch.nn import functional as F

from optimum_gen import InputError, SamplingParams
from optimum_gen.devices.kernels import Kernels
from optimum_gen.diagnostics import tiny
from optimum_gen.layers.moe import describe_load
from optimum_gen.options import Options
from support.checker import TOLERANCE, check_generator, random_prompts, tiny_model
from support.plain import Generator

TUNED = pytest.mark.parametrize("tuned", [False, True], ids=["plain", "tuned"])


def router_logits(model, tokens):
    """Of each MoE layer of transformers' own model: [tokens, experts]."""
    return model(torch.tensor([tokens]), output_router_logits=True).router_logits


def blocks(generator):
    return [layer.block_sparse_moe for layer in generator.engine.decoder.layers]


def deepspeed_loss(logits, top_k):
    from deepspeed.moe import sharded_moe

    settings = {"capacity_factor": 8.0, "min_capacity": 1}
    with torch.compiler.set_stance("force_eager"):
        if top_k == 1:
            return sharded_moe.top1gating(logits, **settings, use_rts=False)[0]
        if top_k == 2:
            return sharded_moe.top2gating(logits, **settings, top2_2nd_expert_sampling=False)[0]
        return sharded_moe.topkgating(logits, top_k, **settings)[0]


@TUNED
@pytest.mark.parametrize("top_k", [1, 2, 3])
def test_losses_are_those_of_deepspeeds_gate_without_padding(top_k, tuned):
    model = tiny_model("mixtral", num_local_experts=6, num_experts_per_tok=top_k)
    long, short = random_prompts([8, 3])
    generator = Generator(model, device="cpu", use_hpu_graphs=tuned, bucket_size=8)
    output = generator.model(
        [long, short + [0] * 5], attention_mask=[[1] * 8, [1] * 3 + [0] * 5], output_moe_losses=True
    )
    layers = zip(router_logits(model, long), router_logits(model, short), strict=True)
    expected = [deepspeed_loss(torch.cat(rows), top_k) for rows in layers]
    torch.testing.assert_close(output.moe_losses, expected, atol=1e-5, rtol=0)


def test_dense_layers_lose_zero_and_losses_come_only_on_request():
    tokens, call = random_prompts([5]), Generator(tiny_model("qwen2_moe"), device="cpu").model
    dense, sparse = call(tokens, output_moe_losses=True).moe_losses
    assert dense.shape == sparse.shape == ()
    assert dense == 0 < sparse
    assert call(tokens).moe_losses is None
    assert Generator(tiny_model("llama"), device="cpu").model(tokens, output_moe_losses=True).moe_losses == [0, 0]


def test_a_padded_row_goes_on_from_its_own_length():
    model, (long, short) = tiny_model("mixtral"), random_prompts([8, 3])
    call = Generator(model, device="cpu", bucket_size=8).model
    pairs = call([long, short + [0] * 5], attention_mask=[[1] * 8, [1] * 3 + [0] * 5]).past_key_values
    logits = call([[7], [7]], [[8], [3]], pairs).logits[:, 0]
    expected = torch.stack([model(torch.tensor([[*prompt, 7]])).logits[0, -1] for prompt in (long, short)])
    torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("mask", [[[0, 1, 1]], [[1, 0, 1]], [[0, 0, 0]], [[1, 1]], [[1, 2, 0]]])
def test_a_mask_that_is_not_right_padding_is_refused(mask):
    with pytest.raises(InputError, match="attention_mask"):
        Generator(tiny_model("mixtral"), device="cpu").model([[1, 2, 3]], attention_mask=mask)


@TUNED
def test_the_load_counts_real_tokens_only(tuned):
    model = tiny_model("mixtral")
    generator = Generator(
        model, device="cpu", use_hpu_graphs=tuned, batch_size=4, bucket_size=8, count_expert_load=True
    )
    params = [SamplingParams(max_new_tokens=count, ignore_eos=True) for count in (2, 7, 4)]
    expected = torch.zeros(2, 4, dtype=torch.long)
    for completion in generator.generate(random_prompts([3, 11, 6]), params):
        for layer, logits in enumerate(router_logits(model, completion.prompt_token_ids + completion.token_ids[:-1])):
            expected[layer] += F.one_hot(logits.topk(2).indices, 4).sum((0, 1))
    decoder = generator.engine.decoder
    generator.warm_up([[5, 6]], params[0])
    assert decoder.expert_load() == dict(enumerate(expected.tolist()))
    assert decoder.expert_load_report()[1:] == [describe_load(*each) for each in enumerate(expected.tolist())]


def test_the_load_is_described():
    assert describe_load(3, [2, 6, 0, 0]) == (
        "layer 3: 8 choices; expert 1 got 3.00x an even share; 2 of 4 unused; per expert: 2 6 0 0"
    )
    assert describe_load(0, [0, 0]) == "layer 0: no tokens yet"
    [notice] = Generator(tiny_model("llama"), device="cpu", count_expert_load=True).engine.decoder.expert_load_report()
    assert "no mixture-of-experts layers" in notice


def test_generation_computes_neither_load_nor_losses(monkeypatch):
    monkeypatch.setattr("optimum_gen.layers.moe.count_choices", lambda *_: pytest.fail("choices were counted"))
    [completion] = Generator(tiny_model("mixtral"), device="cpu").generate([[5]], SamplingParams(max_new_tokens=1))
    assert len(completion.token_ids) == 1


def test_an_expert_runs_only_on_the_tokens_that_chose_it():
    model = tiny_model("mixtral", num_local_experts=16)
    generator = Generator(model, device="cpu", bucket_size=8, count_expert_load=True)
    runs = []
    for expert in (expert for block in blocks(generator) for expert in block.experts):
        expert.w1.register_forward_hook(lambda linear, inputs, _: runs.append((linear, len(inputs[0]))))
    generator.generate(random_prompts([8]), SamplingParams(max_new_tokens=5, ignore_eos=True))

    assert all(rows for _, rows in runs)
    seen = Counter(linear for linear, rows in runs for _ in range(rows))
    loads = generator.engine.decoder.expert_load()
    assert {index: [seen[each.w1] for each in block.experts] for index, block in enumerate(blocks(generator))} == loads


@TUNED
def test_no_token_is_dropped_when_all_choose_one_expert(tuned):
    model = tiny.tiny_model("mixtral", num_experts_per_tok=1)
    for name, parameter in model.named_parameters():
        if name.endswith(".gate.weight"):
            parameter.zero_()
    generator = Generator(model, device="cpu", use_hpu_graphs=tuned, batch_size=4, count_expert_load=True)
    check_generator(generator, model)
    assert all(load.count(0) == 3 for load in generator.engine.decoder.expert_load().values())


def test_the_tuned_path_calls_replaced_experts_as_modules():
    model = tiny_model("mixtral")
    generator = Generator(model, device="cpu", use_hpu_graphs=True, batch_size=2)
    for expert in (expert for block in blocks(generator) for expert in block.experts):
        expert.w2 = torch.nn.Sequential(expert.w2)
    check_generator(generator, model)


def test_the_static_form_reads_no_value_and_ignores_an_unchosen_overflow():
    [block, _] = blocks(Generator(tiny.tiny_model("mixtral"), device="cpu"))
    block.experts[3].w2.weight = torch.nn.Parameter(torch.full((64, 100), torch.inf), requires_grad=False)
    inputs = torch.randn(3, 64), torch.tensor([[0, 1], [2, 0], [1, 2]]), torch.rand(3, 2) + 0.1
    static = Kernels(Options(use_hpu_graphs=True))
    torch.testing.assert_close(static.experts(block, *inputs), block.call_dynamic_moe_op(*inputs))
    assert static.experts(block.to("meta"), *(tensor.to("meta") for tensor in inputs)).shape == (3, 64)
