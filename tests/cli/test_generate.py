"""run_generation.py as a drop-in: its flags, its output, and what it says to bad input."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from optimum_gen import SamplingParams
from optimum_gen.cli import generate, refused_flags
from optimum_gen.cli.commands import COMMANDS
from optimum_gen.cli.main import main
from optimum_gen.cli.main import run as run_module
from optimum_gen.cli.timing import timed_call
from optimum_gen.devices.base import Memory
from optimum_gen.loading import build as loading
from support.adapters import write_adapter
from support.checker import plain_greedy
from support.checkpoints import ROOT, byte_tokenizer, save_tiny
from support.plain import Generator
from support.scripted import scripted_model

SCRIPT = ROOT / "scripts" / "run_generation.py"
TOKENIZER = byte_tokenizer()
ONCE = ["--warmup", "0", "--n_iterations", "1"]
OPTIMUM_HABANA_FLAGS = """
    model_name_or_path device model_revision token trust_remote_code trust_remote_code_tokenizer bf16 max_new_tokens
    max_input_tokens batch_size warmup n_iterations prompt book_source use_chat_template input_embeds seed local_rank
    do_sample temperature top_p top_k penalty_alpha num_beams num_return_sequences bad_words force_words ignore_eos
    assistant_model peft_model use_kv_cache reuse_cache bucket_internal trim_logits bucket_size use_hpu_graphs
    limit_hpu_graphs clear_hpu_graphs_cache show_graphs_count simulate_dyn_prompt reduce_recompile attn_softmax_bf16
    use_flash_attention use_flex_attention flash_attention_recompute flash_attention_causal_mask
    flash_attention_fast_softmax sdp_on_bf16 attn_implementation attn_batch_split decode_attn_batch_split torch_compile
    regional_compile force_static_compile cache_size_limit dynamo_specialize_float dynamo_allow_unspec_int_on_nn_module
    parallel_strategy verbose_workers dataset_name column_name mlcommons_dataset dataset_max_samples run_partial_dataset
    output_dir profiling_warmup_steps profiling_steps profiling_record_shapes profile_whole_sequences
    const_serialization_path save_quantized_model_with_inc saved_model_path pt2e_path pt2e_save pt2e_quant_dtype
    load_quantized_model_with_autogptq load_quantized_model_with_autoawq quantize_with_bnb
    load_quantized_model_with_inc local_quantized_inc_model_path disk_offload
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return str(folder), save_tiny(folder, "starcoder2")


@pytest.fixture
def run(checkpoint, tmp_path, capsys, monkeypatch):
    """Runs the script in this process. Returns results.json, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*flags, model=checkpoint[0], timing=ONCE):
        capsys.readouterr()
        usual = ["--model_name_or_path", model, "--output_dir", "out", "--max_new_tokens", "6"]
        status = run_module("run_generation", [*usual, *timing, *flags])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return json.loads(Path("out/results.json").read_text(encoding="utf-8")), printed.out, printed.err

    return run


def tokens_of(results):
    return [completion["token_ids"] for completion in results["completions"]]


def test_every_flag_of_optimum_habana_is_known():
    known = generate.build_parser()._option_string_actions
    assert len(set(OPTIMUM_HABANA_FLAGS)) == 81
    assert [name for name in OPTIMUM_HABANA_FLAGS if f"--{name}" not in known] == []


def test_labels_and_keys_are_optimum_habanas(run, checkpoint):
    results, out, err = run("--batch_size", "2", "--use_hpu_graphs", "--show_graphs_count", timing=[])
    prompts = ["DeepSpeed is a machine learning framework", "He is working on"]
    expected = [plain_greedy(checkpoint[1], TOKENIZER.encode(prompt), 6) for prompt in prompts]
    texts = [TOKENIZER.decode(tokens, skip_special_tokens=True) for tokens in expected]
    assert results["input"] == [[prompt] for prompt in prompts]
    assert results["output"] == [[prompt + text] for prompt, text in zip(prompts, texts, strict=True)]
    assert results["completions"][1] == {
        "prompt": prompts[1],
        "text": texts[1],
        "token_ids": expected[1],
        "finish_reason": "length",
    }
    assert results["throughput"] == pytest.approx(12 / results["avg_e2e_latency"])
    assert 0 < results["avg_first_token_latency"] < results["avg_e2e_latency"] > results["avg_rest_token_latency"] > 0

    assert out.startswith("Warming up iteration 1/3\nWarming up iteration 2/3\nWarming up iteration 3/3\n")
    assert f"\nInput/outputs:\ninput 1: {(prompts[0],)}\noutput 1.1: {(prompts[0] + texts[0],)}\n\ninput 2:" in out
    stats = re.fullmatch(
        r"(-+)\n(Input tokens\n.*?)\n(Memory allocated.*)\n\1\n", out.partition("Stats:\n")[2], re.DOTALL
    )
    assert len(stats[1]) == len(stats[2])
    assert [re.sub(r"= [\d.e-]+", "= N", line) for line in f"{stats[2]}\n{stats[3]}".splitlines()[1:]] == [
        "Throughput (including tokenization) = N tokens/second",
        "Average first token latency         = N ms",
        "Average rest token latency          = N ms",
        "Average end to end latency          = N ms",
        "Number of HPU graphs                = N",
        "Memory allocated                    = N GB",
        "Max memory allocated                = N GB",
        "Total memory available              = N GB",
        "Graph compilation duration          = N seconds",
    ]
    assert (
        len(re.findall(r"^\d\d/\d\d/\d{4} [\d:]{8} - INFO - \S+ - Time to first token = ", err, re.MULTILINE)) == 3 + 5
    )


def test_every_prompt_is_run_and_too_few_fill_the_batch(run):
    assert run("--prompt", "a", "b", "c")[0]["input"] == [["a"], ["b"], ["c"]]
    assert run("--prompt", "a", "b", "--batch_size", "3")[0]["input"] == [["a"], ["b"], ["a"]]


def test_each_prompt_gets_a_chat_of_its_own(run, checkpoint):
    chats = [TOKENIZER.encode(f"<user>{text}</s><assistant>") for text in ("hi", "there")]
    results = run("--prompt", "hi", "there", "--use_chat_template", "--batch_size", "2")[0]
    assert tokens_of(results) == [plain_greedy(checkpoint[1], chat, 6) for chat in chats]


@pytest.mark.parametrize(
    ("flags", "kept"),
    [([], "abcde"), (["--truncation_side", "left"], "defgh"), (["--use_chat_template"], "<user>ab</s><assistant>")],
)
def test_truncation_is_announced_once(run, checkpoint, flags, kept):
    results, _, err = run("--prompt", "abcdefgh", "x", "--max_input_tokens", "5", *flags)
    assert tokens_of(results)[0] == plain_greedy(checkpoint[1], TOKENIZER.encode(kept), 6)
    assert re.findall(r"Prompt (\d) was truncated from \d+ tokens to 5", err) == ["1"]


def test_sampling_flags_are_applied(run):
    greedy, sampled = tokens_of(run()[0]), tokens_of(run("--do_sample")[0])
    assert sampled != greedy
    assert tokens_of(run("--do_sample")[0]) == sampled != tokens_of(run("--do_sample", "--seed", "1")[0])
    for narrow in (["--temperature", "1e-4"], ["--top_p", "1e-4"], ["--top_k", "1"], ["--min_p", "1"]):
        assert tokens_of(run("--do_sample", *narrow)[0]) == greedy
    first, second = tokens_of(run("--do_sample", "--prompt", "a", "--batch_size", "2")[0])
    assert first != second
    assert tokens_of(run("--repetition_penalty", "0.2")[0]) != greedy


def test_several_outputs_a_prompt_are_numbered(run):
    results, out, _ = run("--prompt", "a", "b", "--num_beams", "3", "--num_return_sequences", "2", "--warmup", "1")
    assert re.findall(r"^(input \d|output \d\.\d):", out, re.MULTILINE) == [
        *("input 1", "output 1.1", "output 1.2"),
        *("input 2", "output 2.1", "output 2.2"),
    ]
    assert [completion["prompt"] for completion in results["completions"]] == ["a", "a", "b", "b"]


@pytest.fixture
def scripted(tmp_path):
    """A checkpoint that continues a one-token prompt with "hi. yo", then EOS."""
    scripted_model({1: TOKENIZER.encode("hi. yo</s>")}, len(TOKENIZER)).save_pretrained(tmp_path / "scripted")
    TOKENIZER.save_pretrained(tmp_path / "scripted")
    return str(tmp_path / "scripted")


def test_eos_and_end_strings(run, scripted):
    def outcome(*flags):
        [completion] = run("--prompt", "x", "--max_new_tokens", "9", *flags, model=scripted)[0]["completions"]
        return len(completion["token_ids"]), completion["finish_reason"], completion["text"][:6]

    assert outcome() == (9, "length", "hi. yo")
    assert outcome("--no-ignore_eos") == (7, "eos", "hi. yo")
    assert outcome("--end_strings", "zz", ". ") == (4, "end_string", "hi")
    assert outcome("--end_strings", ". ", "--include_end_string") == (4, "end_string", "hi. ")


def test_a_stream_is_one_pass_that_stops_at_eos(run, scripted):
    results, out, err = run("--prompt", "x", "y", "--max_new_tokens", "9", "--stream", model=scripted, timing=[])
    assert out.startswith("\ninput 1: ('x',)\nhi. yo\n\ninput 2: ('y',)\nhi. yo\n")
    assert [completion["finish_reason"] for completion in results["completions"]] == ["eos", "eos"]
    assert err.count("End to end latency") == 1


def test_figures_count_real_tokens_and_the_whole_time():
    generator = Generator(scripted_model({3: [9, 2], 13: [9, 9, 9, 9, 2]}, 20), batch_size=2, prefill_chunk=8)
    params, ticks = SamplingParams(max_new_tokens=8), itertools.count()
    timing = timed_call(
        generator, lambda: generator.processor.requests([[5] * 3, [5] * 13], params), print, lambda: next(ticks)
    )
    # One tick a step: three read the prompts, four decode, and the last tick follows the decoding of text.
    assert (timing.tokens, timing.total) == (7, 8)
    assert timing.first_token == (1 + 3) / 2
    assert timing.rest_token == ((4 - 1) + (7 - 3)) / (1 + 4)


def test_simulated_prompt_lengths_are_cycled_and_warmed(run):
    flags = ["--simulate_dyn_prompt", "3", "70", "--use_hpu_graphs", "--bucket_size", "16", "--verbose"]
    _, out, err = run(*flags, timing=["--warmup", "1", "--n_iterations", "3"])
    assert re.findall(r"Generating for shape, (\d+)", out) == ["3", "70", "3"]
    assert re.findall(r"Captured (.*) in [\d.]+ s: (.*)", err) == [
        ("decode 1 x 1, attending 80 of 80", "warm-up"),
        ("decode 1 x 1, attending 16 of 80", "warm-up"),
    ]


def test_graph_limits(run):
    def count(*flags):
        out = run("--use_hpu_graphs", "--bucket_size", "2", "--show_graphs_count", "--n_iterations", "2", *flags)[1]
        return int(re.search(r"Number of HPU graphs += (\d+)", out)[1])

    assert (count("--prompt", "a"), count("--prompt", "a", "--max_graphs", "1")) == (3, 1)
    assert count("--prompt", "a", "--clear_hpu_graphs_cache") == 6


def test_verify_reports_agreement_and_finds_a_fault(run, monkeypatch):
    gap, verdict = re.search(r"prompt 1: largest logit difference (\S+); (.*)", run("--verify")[1]).groups()
    assert (float(gap) < 1e-4, verdict) == (True, "no token differs, of 6")
    monkeypatch.setattr("optimum_gen.devices.kernels.Kernels.rotate", lambda self, heads, *_: -heads.flip(-1))
    gap, verdict = re.search(r"prompt 1: largest logit difference (\S+); (.*)", run("--verify")[1]).groups()
    assert float(gap) > 0.1
    assert "first differs at new token" in verdict


def test_a_job_that_cannot_fit_is_warned_of_before_loading(run, monkeypatch):
    assert "optimum-gen plan" not in run()[2]
    monkeypatch.setattr("optimum_gen.devices.cpu.device.CpuDevice.memory", lambda self: Memory(0, 0, 1000))
    assert re.search("The weights need .* `optimum-gen plan` shows what fits.\n.*Model initialization", run()[2])


def test_profiling_writes_a_trace(run):
    run("--profiling_warmup_steps", "1", "--profiling_steps", "2", "--profiling_record_shapes")
    [trace] = Path("hpu_profile/generate").iterdir()
    assert "Input Dims" in trace.read_text()


def test_the_hub_token_is_never_shown(run):
    results, out, err = run("--token", "hf_secret", "--verbose")
    assert "Args:" in err
    assert "hf_secret" not in out + err + json.dumps(results)


@pytest.mark.parametrize(
    "flags",
    [
        "--temperature 0.5",
        "--flash_attention_recompute",
        "--attn_softmax_bf16",
        "--limit_hpu_graphs",
        "--max_graphs 0",
        "--cache_size_limit 9",
        "--parallel_strategy tp",
        "--profile_whole_sequences",
        "--length_penalty 2",
        "--include_end_string",
        "--clear_hpu_graphs_cache",
        "--truncation_side left",
        "--prompt_lookup_num_tokens 4 --num_beams 2",
    ],
)
def test_a_flag_that_cannot_act_is_named(run, flags):
    assert re.search(rf"No effect here, for lack of .*: {flags.split()[0]}$", run(*flags.split())[2], re.MULTILINE)


def test_adapters_that_are_not_chosen_and_cached_prompts_are_named(run, checkpoint):
    write_adapter(checkpoint[1], "lora", 2)
    err = run("--lora_modules", "a=lora", "--page_size", "4", "--prompt", *["the same long prompt"] * 2)[2]
    assert "for lack of --adapter: --lora_modules" in err
    assert "add --no-prefix_caching" in err


def test_a_constraint_leaves_a_chats_reasoning_free(run):
    template = "{{ messages[0].content }}{% if add_generation_prompt %}<think>{% else %}</think>{% endif %}"
    flags = ["--use_chat_template", "--chat_template", template, "--regex", "a+"]
    free = tokens_of(run(*flags, "--reasoning_end", "</think>")[0])
    assert tokens_of(run(*flags)[0]) == free != [TOKENIZER.encode("aaaaaa")]


def test_a_chat_keeps_the_markers_around_its_answer(run, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|channel|>", "<|message|>"]})
    tokenizer.chat_template = "{# <|channel|>final #}{{ messages[0].content }}"
    answer = "<|channel|>final<|message|>Noon."
    script = tokenizer.encode(f"{answer}</s>", add_special_tokens=False)
    scripted_model({1: script}, len(tokenizer)).save_pretrained(tmp_path / "framing")
    tokenizer.save_pretrained(tmp_path / "framing")
    flags = ["--prompt", "x", "--use_chat_template", "--max_new_tokens", str(len(script) - 1)]
    assert answer in run(*flags, model="framing")[1]


def test_older_spellings_and_harmless_defaults_are_accepted(run):
    flags = "--use_flash_attention true --flash_attention_fast_softmax N --attn_batch_split 1 --local_rank=0 --trim"
    assert tokens_of(run(*flags.split())[0]) == tokens_of(run()[0])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *[([flag, "2"], f"{flag} is not supported. {advice}") for flag, advice in refused_flags.REFUSED.items()],
        (["--prompt", "a", ""], "Prompt 2 is empty"),
        (["--prompt"], "without a prompt"),
        (["--prompt", "a" * 200, "--max_new_tokens", "57"], "context holds 256"),
        (["--do_sample", "--temperature", "0"], "temperature"),
        (["--top_p", "1.5"], "top_p"),
        (["--repetition_penalty", "nan"], "repetition_penalty"),
        (["--batch_size", "0"], "--batch_size"),
        (["--max_new_tokens", "many"], "--max_new_tokens"),
        (["--end_strings", ""], "end_strings"),
        (["--bucket_internal"], "bucket_size"),
        (["--stream", "--n_iterations", "3"], "one pass"),
        (["--stream", "--num_beams", "2"], "one sequence"),
        (["--verify", "--adapter", "a", "--lora_modules", "a=b"], "Give the adapter to --peft_model"),
        (["--json_schema", str(ROOT)], "Is a directory"),
        (["--use_chat_template", "--max_input_tokens", "3"], "leaves no room"),
        (["--attn_implementation", "paged_attention"], "Use eager or sdpa"),
        (["--output_dir", __file__], "Cannot write"),
        (["--output_dir", f"{__file__}/below"], "Cannot write"),
        (["--device", "hpu"], "--device cpu"),
        (["--no_such_flag"], "--no_such_flag"),
    ],
    ids=lambda value: " ".join(value)[:40] if isinstance(value, list) else "",
)
def test_bad_input_gets_one_message_before_weights_load(checkpoint, capsys, monkeypatch, flags, message):
    monkeypatch.delattr(loading, "load_decoder")
    assert main(["generate", "--model_name_or_path", checkpoint[0], *flags]) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert err.startswith("error: ")
    assert err.count("\n") == 1
    assert message in err


def test_a_failed_write_keeps_the_earlier_results(run, checkpoint, monkeypatch):
    before = run()[0]

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    assert main(["generate", checkpoint[0], "--output_dir", "out", "--prompt", "other", *ONCE]) == 2
    assert [path.name for path in Path("out").iterdir()] == ["results.json"]
    assert json.loads(Path("out/results.json").read_text(encoding="utf-8")) == before


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "optimum_gen", command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "usage:" in result.stdout
    assert not re.findall(r"\| +(torch|transformers|numpy)$", result.stderr, re.MULTILINE)


def test_ctrl_c_exits_cleanly(checkpoint, tmp_path):
    command = [sys.executable, "-u", SCRIPT, checkpoint[0], "--warmup", "9999", "--output_dir", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("Warming up")
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=120)
    assert process.returncode == 130
    assert "Traceback" not in err
    assert list(tmp_path.iterdir()) == []


def test_a_swallowed_ctrl_c_comes_back_and_clean_up_is_spared(monkeypatch):
    cleaned = []

    def command(_):
        try:
            with contextlib.suppress(KeyboardInterrupt):
                signal.getsignal(signal.SIGINT)()
            for _ in range(3000):
                time.sleep(0.01)
        finally:
            time.sleep(0.3)
            cleaned.append(True)

    monkeypatch.setattr(generate, "main", command)
    monkeypatch.setattr("optimum_gen.cli.interrupts.REPEAT_SECONDS", 0.05)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert main(["generate"]) == 130
    finally:
        signal.signal(signal.SIGINT, before)
    assert cleaned


def test_results_never_replace_a_pipe_or_a_device(checkpoint, tmp_path, capsys):
    os.mkfifo(tmp_path / "results.json")
    assert main(["generate", checkpoint[0], "--output_dir", str(tmp_path), *ONCE]) == 2
    assert "not a plain file" in capsys.readouterr().err
    assert (tmp_path / "results.json").is_fifo()


def test_a_trace_that_cannot_be_written_is_refused_before_the_run(checkpoint, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("hpu_profile").touch()
    assert main(["generate", checkpoint[0], "--profiling_steps", "2", *ONCE]) == 2
    assert capsys.readouterr().err.startswith("error: Cannot write to the folder hpu_profile")


def test_results_are_written_through_a_link(run):
    Path("out").mkdir()
    Path("out/results.json").symlink_to("../kept.json")
    assert run()[0] == json.loads(Path("kept.json").read_text(encoding="utf-8"))
