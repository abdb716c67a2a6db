"""The tuned CPU path: its kernels against torch, its tape, and its build."""

import pytest
import torch
from torch.nn import functional as F

from optimum_gen import Generator
from optimum_gen.devices.cpu import build
from optimum_gen.devices.cpu.native import PackedLinear
from optimum_gen.devices.cpu.tape import Tape
from optimum_gen.devices.kernels import Kernels
from optimum_gen.options import Options
from support.checker import check_family, tiny_model
from support.native import native_kernels  # noqa: F401


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (37, 33), (64, 128), (4100, 300)])
def test_linear_equals_torch_and_does_not_depend_on_the_batch(kernels, dtype, inputs, outputs):
    linear = torch.nn.Linear(inputs, outputs, dtype=dtype).requires_grad_(False)
    packed, hidden = PackedLinear(linear, kernels), torch.randn(29, inputs)
    whole = packed(hidden)
    torch.testing.assert_close(whole, F.linear(hidden, linear.weight.float(), linear.bias.float()), atol=2e-5, rtol=0)
    for rows in range(1, 14):
        assert torch.equal(packed(hidden[:rows]), whole[:rows])


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (4, 1, 10), (2, 2, 80), (5, 1, 128)])
@pytest.mark.parametrize(("width", "mask_heads"), [(1, 1), (3, 1), (2, None)])
def test_attention_equals_torch(kernels, heads, kv_heads, size, width, mask_heads):
    query = torch.randn(2, width, heads, size).transpose(1, 2)
    key, value = (torch.randn(2, kv_heads, 700, size)[:, :, :600] for _ in range(2))
    mask = torch.randn(2, mask_heads or heads, width, 600)
    mask[0, ..., :7] = mask[0, ..., 530:] = mask[1, ..., 1:] = -1e9
    arguments = (query, key, value, mask, 0.2, "None", False)
    torch.testing.assert_close(
        kernels.attention(*arguments), Kernels(Options()).attention(*arguments), atol=1e-5, rtol=0
    )


def test_norm_and_rotary_equal_torch(kernels):
    plain, heads, weight = Kernels(Options()), torch.randn(2, 3, 5, 22), torch.randn(22)
    cos, sin = (table(torch.randn(2, 3, 1, 11).repeat(1, 1, 1, 2)) for table in (torch.cos, torch.sin))
    torch.testing.assert_close(kernels.rms_norm(heads, weight, 1e-5), plain.rms_norm(heads, weight, 1e-5))
    torch.testing.assert_close(kernels.rotate(heads, cos, sin, False), plain.rotate(heads, cos, sin, False))


def test_a_tape_replays_on_new_values_without_python(kernels):
    calls, state = [], torch.zeros(4, 6)

    def step(values, index):
        calls.append(1)
        state.index_copy_(0, index, (F.silu(values * 30) + values)[None])
        return state.sum(1).topk(2).values * values[:2]

    values, index, tape = torch.randn(6), torch.tensor([0]), Tape(step, kernels)
    tape(values, index)
    values.copy_(torch.tensor([-9.0, -1, 0, 0.01, 1, 9]))
    index.fill_(2)
    replayed = tape(values, index).clone()
    assert len(calls) == 1
    torch.testing.assert_close(replayed, step(values, index))


def test_a_tape_refuses_to_freeze_a_value(kernels):
    with pytest.raises(RuntimeError, match="depends on tensor values"):
        Tape(lambda values: values * values.sum().item(), kernels)(torch.ones(2))


def test_kernels_are_built_once_and_again_if_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTIMUM_GEN_CACHE", str(tmp_path / "first"))
    build.load_library()
    [library] = (tmp_path / "first").iterdir()
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        assert build.load_library().panel_width() > 0
    (tmp_path / library.name).write_text("half a file")
    monkeypatch.setenv("OPTIMUM_GEN_CACHE", str(tmp_path))
    assert build.load_library().panel_width() > 0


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
    tape = Tape(lambda index: state.index_copy_(0, index, torch.ones(1, 6)), kernels)
    tape(index)
    with pytest.raises(IndexError, match="copy_rows"):
        tape(index.fill_(4))


def test_a_tapes_argmax_takes_the_first_of_equals_as_torch_does(kernels):
    values, tape = torch.zeros(5, 1003), Tape(lambda values: values.argmax(-1), kernels)
    tape(values)
    values.copy_(torch.randint(-300, 0, values.shape))
    values[1], values[2, -1] = -torch.inf, 1
    assert torch.equal(tape(values), values.argmax(-1))
