"""The tuned CPU path: its kernels against torch, its tape, and its build."""

import pytest
import torch
from torch.nn import functional as F
from transformers.activations import ACT2FN

from optimum_gen import InputError, SamplingParams
from optimum_gen.devices.cpu import build, cpuinfo, instruction_sets
from optimum_gen.devices.cpu.graph import CpuGraph
from optimum_gen.devices.cpu.operations import Operation
from optimum_gen.devices.cpu.tuning import pack_weights
from optimum_gen.devices.kernels import Kernels
from optimum_gen.options import Options
from support.checker import check_family, random_prompts, tiny_model
from support.native import native_kernels  # noqa: F401
from support.plain import Generator


@pytest.mark.parametrize("size", [2, 22, 64, 70])
def test_norm_and_rotary_equal_torch(kernels, size):
    plain, heads, weight = Kernels(Options(use_hpu_graphs=False)), torch.randn(2, 3, 5, size), torch.randn(size)
    cos, sin = torch.randn(2, 2, 3, 1, size)
    torch.testing.assert_close(kernels.rms_norm(heads, weight, 1e-5), plain.rms_norm(heads, weight, 1e-5))
    for interleaved in (False, True):
        arguments = (heads, cos, sin, interleaved)
        torch.testing.assert_close(kernels.rotate(*arguments), plain.rotate(*arguments))


@pytest.mark.parametrize("name", ["silu", "swish", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"])
def test_activations_equal_torch(kernels, name):
    values = torch.cat((torch.randn(5, 37) * 4, torch.tensor([[-1e9, -90, 0, 90, 1e9]]).T), dim=1)
    pack_weights(tuned := torch.nn.Sequential(ACT2FN[name]), kernels)
    assert "forward" in vars(tuned[0])
    torch.testing.assert_close(tuned(values), ACT2FN[name](values), atol=2e-6, rtol=2e-6)
    assert tuned(torch.tensor([torch.nan])).isnan()


def test_an_operation_takes_just_its_own_arguments(kernels):
    with pytest.raises(TypeError, match="add takes 5 arguments"):
        kernels.launcher.run(Operation("add", (1, 1)))


def test_a_tape_gives_the_bits_of_a_plain_run_in_one_call_of_the_library(kernels):
    linears = [kernels.linear(torch.randn(96, 96) / 10, None) for _ in range(3)]
    table, state, weight = torch.randn(9, 96), torch.zeros(5, 96, dtype=torch.bfloat16), torch.randn(96)

    def step(tokens, places):
        hidden = F.embedding(tokens, table)
        for _ in range(20):
            normed = kernels.rms_norm(hidden, weight, 1e-5)
            gate = linears[0](normed)
            normed.view(-1, 8).index_copy_(0, places, hidden.view(-1, 8)[:3])  # so it must be prepared again
            hidden = hidden + linears[2](gate * linears[1](normed))
        return state.index_copy_(0, places, hidden.bfloat16()).index_select(0, places), hidden.amax(-1)

    tokens, places, tape = torch.tensor([0, 1, 2]), torch.tensor([4, 0, 2]), CpuGraph(step, kernels.launcher)
    tape(tokens, places)
    assert len(tape._recording.calls) == 1
    assert len(tape._recording.buffers._all) < 15  # of 180 intermediates
    for _ in range(10):
        replayed = tape(tokens.random_(9), places)
        assert all(map(torch.equal, replayed, step(tokens, places)))


def test_a_tape_replays_on_new_values_without_python(kernels):
    calls, state = [], torch.zeros(4, 6)

    def step(values, index):
        calls.append(1)
        state.index_copy_(0, index, (F.silu(values * 30) + values)[None])
        return state.sum(1).topk(2).values * values[:2]

    values, index, tape = torch.randn(6), torch.tensor([0]), CpuGraph(step, kernels.launcher)
    tape(values, index)
    values.copy_(torch.tensor([-9.0, -1, 0, 0.01, 1, 9]))
    index.fill_(2)
    replayed = tape(values, index).clone()
    assert len(calls) == 1
    torch.testing.assert_close(replayed, step(values, index))


def test_a_tapes_small_operations_give_what_torch_gives(kernels):
    def step(floats, longs, halves):
        flags, turned = floats > 0.25, floats.transpose(0, 2)
        return (
            *(floats * 0.1, floats - longs, longs * 2**61 + 3, longs * 0.3, turned + turned[:1], turned.contiguous()),
            *(flags, longs >= longs[:, None], floats == floats, floats.abs() < torch.inf, longs < 0.5, longs.abs()),
            *(
                floats.maximum(floats[0]),
                longs.maximum(-longs),
                torch.where(flags, longs, -7),
                flags.where(flags, True),
            ),
            *(flags.float(), flags + flags, longs.float(), halves.float(), floats.bool(), torch.arange(150) - longs),
        )

    def inputs():
        floats = torch.randn(2, 3, 150).index_fill(2, torch.randint(150, (3,)), torch.nan)
        return floats, torch.randint(-9, 9, (3, 150)) * 10 ** torch.randint(12, (150,)), torch.randn(5).bfloat16()

    tape, kept = CpuGraph(step, kernels.launcher), inputs()
    tape(*kept)
    assert len(tape._recording.calls) <= 3  # torch is left with the negation
    for old, new in zip(kept, inputs(), strict=True):
        old.copy_(new)
    torch.testing.assert_close(tape(*kept), step(*kept), atol=0, rtol=0, equal_nan=True)


def test_a_tapes_constant_is_fresh_in_each_replay(kernels):
    tape, values = CpuGraph(lambda values: torch.zeros(3).add_(values), kernels.launcher), torch.ones(3)
    assert [tape(values).tolist() for _ in range(3)] == [[1, 1, 1]] * 3


@pytest.mark.parametrize(
    ("shape", "axis", "is_invariant"),
    [((2, 3, 8), -1, True), ((2, 3, 8), 2, True), ((2, 3, 8), 1, False), ((1, 40_000), -1, False)],
)
@pytest.mark.parametrize("reduce", [torch.sum, torch.mean, torch.softmax])
def test_only_reductions_of_short_rows_count_as_batch_invariant(kernels, reduce, shape, axis, is_invariant):
    graph = CpuGraph(lambda values: reduce(values, axis), kernels.launcher)
    graph(torch.randn(shape))
    assert graph.is_batch_invariant == is_invariant


def test_a_tape_refuses_to_freeze_a_value(kernels):
    with pytest.raises(RuntimeError, match="depends on tensor values"):
        CpuGraph(lambda values: values * values.sum().item(), kernels.launcher)(torch.ones(2))


def test_kernels_are_built_once_for_a_processor_and_again_if_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "SOURCES", tmp_path / "sources")
    build.SOURCES.mkdir()
    (build.SOURCES / "library.cpp").write_text(
        'extern "C" __attribute__((visibility("default"))) int f() { return 7; }'
    )
    monkeypatch.setenv("OPTIMUM_GEN_CACHE", str(tmp_path / "first"))
    build.load_library()
    [library] = (tmp_path / "first").iterdir()
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        assert build.load_library().f() == 7
        patch.setattr(cpuinfo, "field", lambda *_: "another processor")
        with pytest.raises(build.BuildError):
            build.load_library()
    (tmp_path / library.name).write_text("half a file")
    monkeypatch.setenv("OPTIMUM_GEN_CACHE", str(tmp_path))
    assert build.load_library().f() == 7


def test_the_instruction_set_is_the_best_that_the_processor_and_the_cap_allow(monkeypatch):
    monkeypatch.setattr(cpuinfo, "field", lambda *_: "avx2 fma avx512f avx512bw avx512dq avx512vl avx512_bf16")
    for cap, chosen in (("", "avx512"), ("avx512_bf16", "avx512"), ("avx_vnni", "avx2"), ("portable", "portable")):
        monkeypatch.setenv(instruction_sets.CAP, cap)
        assert instruction_sets.chosen() == chosen
    monkeypatch.setenv(instruction_sets.CAP, "sse")
    with pytest.raises(InputError, match="OPTIMUM_GEN_CPU_ISA must be one of portable, avx2"):
        Generator(tiny_model("llama"), device="cpu", use_hpu_graphs=True)


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-compiler", "No C++ compiler"), ("false", "could not build")]
)
def test_without_a_compiler_it_says_so_and_runs_eagerly(tmp_path, monkeypatch, caplog, compiler, message):
    monkeypatch.setenv("OPTIMUM_GEN_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    assert check_family("llama", use_hpu_graphs=True).graphs_built == 0
    assert message in caplog.text
    assert "Running eagerly" in caplog.text


def test_the_tuned_path_keeps_bfloat16_weights_in_bfloat16():
    generator = Generator(tiny_model("llama"), dtype="bfloat16", torch_compile=True)
    assert generator.device.describe()["mode"] == "tuned"
    assert {parameter.dtype for parameter in generator.model.parameters() if parameter.dim() > 1} == {torch.bfloat16}


def test_a_tape_refuses_a_row_outside_its_tensor(kernels):
    state, index = torch.zeros(4, 6), torch.tensor([3])
    tape = CpuGraph(lambda index: state.index_copy_(0, index, torch.ones(1, 6)), kernels.launcher)
    tape(index)
    with pytest.raises(IndexError, match="put_rows"):
        tape(index.fill_(4))


def test_a_tapes_argmax_takes_the_first_of_equals_as_torch_does(kernels):
    values, tape = torch.zeros(5, 1003), CpuGraph(lambda values: values.argmax(-1), kernels.launcher)
    tape(values)
    values.copy_(torch.randint(-300, 0, values.shape))
    values[1], values[2, -1] = -torch.inf, 1
    values[3, 500:502] = torch.nan
    assert torch.equal(tape(values), values.argmax(-1))


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_rounded_logits_do_not_depend_on_the_batch_the_chunks_or_the_pages(quantize):
    prompts, params = random_prompts([37, 5, 20]), SamplingParams(max_new_tokens=6, ignore_eos=True, logprobs=True)

    def logprobs(**options):
        options |= {"device": "cpu", "dtype": "bfloat16", "use_hpu_graphs": True, "quantize": quantize}
        return [each.logprobs for each in Generator(tiny_model("llama"), **options).generate(prompts, params)]

    alone = logprobs()
    assert logprobs(batch_size=3, prefill_chunk=8) == logprobs(batch_size=3, page_size=4, prefill_chunk=24) == alone
    exact = logprobs(float32_activations=True)
    assert exact != alone
    assert [each[0] for each in exact] == pytest.approx([each[0] for each in alone], abs=0.1)
