"""Quantized linear layers. Runs on the stand-in, in a child process, in lazy mode and in eager mode."""

import copy

import torch
from gaudi_standin import settings, stats
from pytest import raises
from torch._dynamo.utils import counters

from optimum_gen import SamplingParams
from optimum_gen.devices import open_device
from optimum_gen.devices.hpu.quantized import E4M3, NF4_VALUES, Card, within_range
from optimum_gen.devices.quantized import QuantizedWeight, pack_nibbles
from optimum_gen.diagnostics.verify import record_logits
from optimum_gen.options import Options
from support.checker import random_prompts, tiny_model
from support.plain import Generator

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_weight(kind, outputs, inputs, group, rows=1, **fields):
    blocks = (-(-outputs // rows), -(-inputs // group))
    if kind == "fp8":
        codes, size = (torch.randn(outputs, inputs) * 200).clamp(-448, 448).to(E4M3), 200
    elif kind == "int8":
        codes, size = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8), 70
    else:
        codes, size = pack_nibbles(torch.randint(16, (outputs, inputs))), 6
        fields = {"zeros": torch.randint(16, blocks, dtype=torch.int8)} | fields if "table" not in fields else fields
    scales = (0.5 + torch.rand(blocks)) / size / inputs**0.5
    return QuantizedWeight(codes=codes, scales=scales, group=group, rows=rows, **fields)


def layouts():
    """Each weight, and the layers that serve it in float32 and in bfloat16."""
    torch.manual_seed(0)
    plain, nf4 = "DequantizingLinear", torch.tensor(NF4_VALUES)
    return [
        (random_weight("int4", 16, 64, 32), "Uint4Linear", "Uint4Linear"),
        (random_weight("int4", 16, 64, 16, zeros=8, order=torch.randperm(64)), "Uint4Linear", "Uint4Linear"),
        (random_weight("int4", 16, 64, 32, zeros=16), plain, plain),
        (random_weight("int4", 12, 40, 32), plain, plain),
        (random_weight("int4", 6, 128, 64, table=nf4), "Nf4Linear", "Nf4Linear"),
        (random_weight("int4", 6, 128, 64, table=FP4), plain, plain),
        (random_weight("int8", 6, 40, 40), plain, plain),
        (random_weight("fp8", 6, 40, 40), plain, "Fp8Linear"),
        (random_weight("fp8", 6, 40, 40, rows=4), plain, "Fp8Linear"),
        (random_weight("fp8", 256, 384, 128, rows=128), plain, "BlockFp8Linear"),
        (random_weight("fp8", 136, 256, 128, rows=128), plain, plain),
        (random_weight("fp8", 576, 256, 128, rows=128), plain, plain),
        (random_weight("fp8", 576, 256, 128, rows=128, rounds_inputs=True), plain, "PaddedBlockFp8Linear"),
    ]


def case_every_layout_equals_its_dequantized_weight_in_a_graph_and_outside():
    for column, (dtype, most_error) in enumerate((("float32", 1e-6), ("bfloat16", 0.01))):
        device = open_device(Options(device="hpu", dtype=dtype, use_hpu_graphs=True))
        for weight, *kinds in layouts():
            bias, hidden = torch.randn(weight.shape[0]) / 9, torch.randn(2, 3, weight.shape[1]).to(device.dtype)
            hidden[0, 0], hidden[0, 1] = 0, hidden[0, 1] * 1000  # neither may disturb the other tokens
            ordered = hidden if weight.order is None else hidden[..., weight.order]
            expected = ordered.float() @ weight.dequantize(torch.float32).T + bias
            layer = device.quantized_linear(weight, bias.to(device.dtype))
            assert type(layer).__name__ == kinds[column]
            torch._dynamo.reset()
            counters.clear()
            graph = device.capture(layer) if device.captures else device.compile(layer)
            with stats.counting() as added:
                results = [call(hidden.to("hpu")).cpu() for call in (layer, graph, graph)]
            assert not added["cpu_fallbacks"] and not counters["graph_break"], (layer, counters["graph_break"])
            allowed = 0.06 if "Fp8" in kinds[column] else most_error  # activations are rounded to three bits
            for result in results:
                assert ((result - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < allowed, (layer, dtype)
            if hasattr(layer, "widen") and weight.order is None:
                whole = layer.widen().cpu().float()
                whole, stored = whole.T if layer.is_transposed else whole, weight.dequantize(torch.float32)
                assert (whole - stored).norm() / stored.norm() < most_error, layer


def case_gaudi_2_reads_every_fp8_value_without_clipping():
    codes = torch.tensor([[code for code in range(256) if code & 127 != 127]], dtype=torch.uint8).view(E4M3)
    weight = QuantizedWeight(codes=codes, scales=torch.ones(1, 1), group=254)
    if settings.CARD == "GAUDI2":
        with raises(RuntimeError, match="ends at 240"):
            codes.to("hpu").float()
    card = Card("GAUDI2", (1, 24), True, torch.bfloat16)
    halved = within_range(weight, card)
    moved = halved.dequantize(torch.float32) != codes.float()
    assert halved.codes.float().max() == 224 and moved.sum() == 2 * 8 and codes.float()[moved].abs().max() < 0.03
    assert torch.equal(
        within_range(weight, card._replace(dtype=torch.float32)).dequantize(torch.float32), codes.float()
    )
    assert within_range(weight, card._replace(name="GAUDI3")) is weight and within_range(halved, card) is halved


def case_experts_of_unlike_formats_are_widened_for_the_fused_op():
    prompts, params = random_prompts([5]), SamplingParams(max_new_tokens=3)
    model = copy.deepcopy(tiny_model("mixtral", num_local_experts=10 if settings.LAZY else 2, num_hidden_layers=1))
    generator, reference = (Generator(model, device=name, use_hpu_graphs=name == "hpu") for name in ("hpu", "cpu"))
    calls = []
    for path, linear in list(reference.model.named_modules()):
        if ".experts." in path and isinstance(linear, torch.nn.Linear):
            weight = random_weight("int8" if ".experts.1." in path else "int4", *linear.weight.shape, 8)
            linear.weight.data = weight.dequantize(torch.float32)
            generator.model.set_submodule(path, layer := generator.device.quantized_linear(weight, None))
            if settings.LAZY:
                layer.register_forward_hook(lambda *_: calls.append(1))
    counters.clear()
    generator.warm_up(prompts, params)
    with stats.counting() as added:
        [ours], [theirs] = (record_logits(g, g.processor.requests(prompts, params)) for g in (generator, reference))
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=0)
    assert added["graphs"] == added["cpu_fallbacks"] == 0, added
    assert not counters["graph_break"], counters["graph_break"]
    assert not calls
