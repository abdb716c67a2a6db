"""With no flags, a model runs once, in its checkpoint's dtype, on the fast path. optimum-habana's scripts do not."""

import json
import logging
from pathlib import Path

import pytest
import torch
from standin.child import Launch
from transformers import OlmoConfig, OlmoForCausalLM

from optimum_gen import Generator, SamplingParams
from optimum_gen.cli import main, serve
from optimum_gen.devices.cpu import build
from optimum_gen.fp8.config import read_config
from optimum_gen.options import Options
from optimum_gen.startup.build import build as build_session
from optimum_gen.startup.defaults import with_checkpoint_dtype
from optimum_gen.startup.local import open_run
from support.checker import plain_greedy
from support.checkpoints import byte_tokenizer, save_tiny
from support.scripted import scripted_model

TOKENIZER = byte_tokenizer()
CASES = Path(__file__).parent / "devices" / "hpu_default_cases.py"
LAUNCHES = [
    Launch("lazy", CASES, quick="python_takes_the_fast_path", EXPECTED_MODE="lazy, HPU graphs"),
    Launch("eager", CASES, PT_HPU_LAZY_MODE=0, EXPECTED_MODE="eager, hpu_backend"),
]


def save(folder, dtype):
    model = save_tiny(folder).to(getattr(torch, dtype))
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def bfloat16(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bfloat16")
    save(folder, "bfloat16")
    return str(folder)


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """A checkpoint that continues a one-token prompt with "hi", EOS and "yo". It ends a longer prompt at once."""
    folder = tmp_path_factory.mktemp("scripted")
    scripts = {1: TOKENIZER.encode("hi</s>yo"), 20: [TOKENIZER.eos_token_id]}
    scripted_model(scripts, len(TOKENIZER)).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def without_family(tmp_path_factory):
    folder = tmp_path_factory.mktemp("olmo")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    OlmoForCausalLM(OlmoConfig(vocab_size=len(TOKENIZER), eos_token_id=2, **sizes)).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def started(monkeypatch, tmp_path):
    """The `Startup` of each model that a command loads. Commands run in an empty folder."""
    monkeypatch.chdir(tmp_path)
    startups = []
    monkeypatch.setattr(
        "optimum_gen.generator.build", lambda run, longest: startups.append(run) or build_session(run, longest)
    )
    return startups


def path_of(holder):
    return holder.options.precision, holder.device.describe()["mode"]


def warnings_in(caplog):
    ours = [record for record in caplog.records if record.name.startswith("optimum_gen")]
    return [record.getMessage() for record in ours if record.levelno >= logging.WARNING]


def completions():
    return json.loads(Path("results.json").read_text())["completions"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_python_takes_the_checkpoints_dtype_and_the_tuned_path(tmp_path, caplog, dtype):
    model = save(tmp_path, dtype)
    generators = [Generator.from_pretrained(tmp_path, device="cpu"), Generator(model, device="cpu")]
    assert [path_of(generator) for generator in generators] == [(dtype, "tuned")] * 2
    assert warnings_in(caplog) == []
    if dtype != "bfloat16":  # in which the kernels round
        [completion] = generators[0].generate([[5, 6, 7]], SamplingParams(max_new_tokens=6, ignore_eos=True))
        assert completion.token_ids == plain_greedy(model.float(), [5, 6, 7], 6)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"dtype": "float32"}, ("float32", "tuned")),
        ({"use_hpu_graphs": False}, ("bfloat16", "eager")),
        ({"use_hpu_graphs": False, "torch_compile": True}, ("bfloat16", "tuned")),
        ({"habana_defaults": True}, ("float32", "eager")),
        ({"habana_defaults": True, "dtype": "auto", "use_hpu_graphs": True}, ("bfloat16", "tuned")),
        ({"disk_offload": True}, ("bfloat16", "eager")),
        ({"disk_offload": True, "use_hpu_graphs": True}, ("bfloat16", "tuned")),
    ],
)
def test_what_the_user_gives_wins(bfloat16, caplog, options, expected):
    assert path_of(Generator.from_pretrained(bfloat16, device="cpu", **options)) == expected
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("device", "stored", "fp8", "expected"),
    [
        ("hpu", "float32", None, "float32"),
        ("hpu", "float16", None, "bfloat16"),
        ("hpu", "float32", "maxabs_quant", "bfloat16"),
        ("cuda", "float16", None, "float16"),
        ("cpu", "float32", "maxabs_measure", "float32"),
        ("cpu", "float16", "maxabs_measure", "bfloat16"),
        ("cpu", "float64", None, "float32"),
        ("cpu", "float8_e4m3fn", None, "bfloat16"),
    ],
)
def test_a_dtype_that_cannot_run_gives_way(device, stored, fp8, expected):
    assert with_checkpoint_dtype(Options(device=device), stored, fp8 and read_config(fp8)).dtype == expected


@pytest.mark.parametrize("asked", [None, True])
def test_a_missing_compiler_or_fp8_is_a_warning_only_if_the_tuned_path_was_asked_for(
    bfloat16, caplog, monkeypatch, tmp_path, asked
):
    def fail():
        raise build.BuildError("There is no compiler.")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(build, "load_library", fail)
    for quant_config in ("", "maxabs_measure"):
        caplog.clear()
        startup = open_run(Options(device="cpu", use_hpu_graphs=asked, quant_config=quant_config), bfloat16)
        assert path_of(startup) == ("bfloat16", "eager")
        assert any("tuned" in warning for warning in warnings_in(caplog)) == bool(asked)


def test_a_model_without_a_family_is_not_blamed_for_our_defaults(without_family, caplog):
    served = serve.read_options(serve.parse(["m", "--device", "cpu"]))
    for options in (Options(device="cpu"), served):
        caplog.clear()
        assert path_of(Generator.from_startup(open_run(options, without_family))) == ("float32", "eager")
        [warning] = warnings_in(caplog)
        assert "has no family" in warning


@pytest.mark.parametrize(
    ("command", "flags", "expected", "batch_size"),
    [
        ("generate", "--prompt a", ("bfloat16", "tuned"), 1),
        ("generate", "--prompt a --dtype float32 --no-use_hpu_graphs", ("float32", "eager"), 1),
        ("generate", "--prompt a --bf16 --dtype bfloat16", ("bfloat16", "tuned"), 1),
        ("generate", "--prompt_file in.txt --output_file out.jsonl", ("bfloat16", "tuned"), 8),
        ("generate", "--prompt_file in.txt --batch_size 1", ("bfloat16", "tuned"), 1),
        ("generate", "--prompt_file in.txt --reuse_cache", ("bfloat16", "tuned"), 1),
        ("run_generation", "--prompt a", ("float32", "eager"), 1),
        ("run_generation", "--prompt_file in.txt", ("float32", "eager"), 1),
        ("run_generation", "--prompt a --dtype auto --use_hpu_graphs", ("bfloat16", "tuned"), 1),
    ],
)
def test_the_commands_defaults(bfloat16, started, capsys, command, flags, expected, batch_size):
    Path("in.txt").write_text("one\ntwo\n")
    assert main.run(command, [bfloat16, "-d", "cpu", "--max_new_tokens", "2", *flags.split()]) == 0
    [startup] = started
    assert (path_of(startup), startup.options.batch_size) == (expected, batch_size)
    assert "No effect" not in capsys.readouterr().err


def test_quantize_and_an_evaluation_take_the_defaults(bfloat16, started):
    from optimum_gen.evaluation import OptimumGenLM

    flags = ["-d", "cpu", "--quantize", "int8", "--output_dir", "saved", "--max_length", "16"]
    assert main.run("quantize", [bfloat16, *flags]) == 0
    startups = [*started, OptimumGenLM(bfloat16, device="cpu").worker.startup]
    assert [path_of(startup) for startup in startups] == [("bfloat16", "tuned")] * 3


def test_a_plan_takes_the_defaults(tmp_path, capsys):
    save(tmp_path, "float16")
    assert main.run("plan", [str(tmp_path)]) == 0
    out = capsys.readouterr().out
    assert "in bfloat16." in out
    assert "Graphs that warm-up builds on each card: 2\n" in out


@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_two_precisions_are_refused(bfloat16, capsys, dtype):
    assert main.run("generate", [bfloat16, "--bf16", "--dtype", dtype]) == 2
    assert f"--bf16 and --dtype {dtype} contradict" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "flags", "calls", "text"),
    [
        ("generate", "", 1, "hi"),
        ("generate", "--batch_size 3", 1, "hi"),
        ("generate", "--num_beams 2", 1, "hi"),
        ("generate", "--ignore_eos", 1, "hiyo"),
        ("generate", "--n_iterations 2", 3 + 2, "hi"),
        ("generate", "--warmup 0", 5, "hi"),
        ("generate", "--warmup 0 --num_beams 2", 5, "hi"),
        ("generate", "--warmup 0 --simulate_dyn_prompt 1", 5, "hi"),
        ("generate", "--warmup 0 --ignore_eos", 5, "hiyo"),
        ("run_generation", "", 3 + 5, "hiyo"),
    ],
)
def test_only_timing_flags_time_and_the_text_ends_at_eos(scripted, started, capsys, command, flags, calls, text):
    usual = ["-d", "cpu", "--prompt", "x", "--max_new_tokens", "5", "--output_dir", "."]
    assert main.run(command, [scripted, *usual, *flags.split()]) == 0
    out, err = capsys.readouterr()
    assert err.count("End to end latency") == (calls if calls > 1 else 0)
    assert [completion["text"] for completion in completions()] == [text]
    assert ("hiyo" in out) == (text == "hiyo")
    if calls == 1:
        assert out == f"{text}\n"
    else:  # a timed call makes its whole budget
        assert "hi" in out.partition("Stats:")[0].partition("input 1:")[2]
        results = json.loads(Path("results.json").read_text())
        assert results["throughput"] * results["avg_e2e_latency"] == pytest.approx(5)


def test_a_checkpoint_that_asks_for_beams_runs_without_flags(started, capsys):
    save_tiny("model")
    Path("model/generation_config.json").write_text('{"num_beams": 2}')
    assert main.run("generate", ["model", "-d", "cpu", "--prompt", "x", "--max_new_tokens", "2"]) == 0
    out, err = capsys.readouterr()
    assert out.strip()
    assert "[2 tokens, " in err


def test_an_empty_answer_points_to_the_chat_template(scripted, capsys):
    for prompt, is_empty in (("x", False), ("x" * 20, True)):
        assert main.run("generate", [scripted, "-d", "cpu", "--prompt", prompt, "--max_new_tokens", "5"]) == 0
        assert ("add --use_chat_template" in capsys.readouterr().err) == is_empty


@pytest.mark.parametrize(("launch", "case"), [case for launch in LAUNCHES for case in launch.cases()])
def test_on_the_stand_in(launch, case):
    launch.check(case)
