"""An untimed `optimum-gen generate` in a pipeline: the prompt from stdin, the text on stdout, the rest on stderr."""

import json
import os
import re
import subprocess
import sys
import threading

import pytest
from cli.typing_in import piped, run

from optimum_gen.cli import standard_input
from optimum_gen.cli.prompt_flags import DEFAULT_PROMPTS
from support.checker import plain_greedy
from support.checkpoints import byte_tokenizer, save_tiny

TOKENIZER = byte_tokenizer()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The command's first arguments, and a function that gives transformers' continuation of a prompt."""
    folder = tmp_path_factory.mktemp("one_pass")
    model = save_tiny(folder)

    def continuation(prompt):
        return TOKENIZER.decode(plain_greedy(model, TOKENIZER.encode(prompt), 6), skip_special_tokens=True)

    return ["generate", str(folder), "-d", "cpu", "--no-use_hpu_graphs", "--max_new_tokens", "6"], continuation


@pytest.fixture
def open_pipe(monkeypatch):
    """Standard input is a pipe whose writer stays. Gives its two ends."""
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "wb", buffering=0) as feeder:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield stdin, feeder


@pytest.mark.parametrize(
    ("data", "prompt"),
    [(b"2+2?\n", "2+2?"), (b"a\r\nb\n\n", "a\nb\n"), ("é".encode("utf-16"), "é"), (b"--help", "--help")],
)
def test_a_piped_prompt_gives_its_text_and_one_line_of_figures(tiny, data, prompt):
    command, continuation = tiny
    status, out, err = piped(data, *command)
    assert (status, out) == (0, f"{continuation(prompt)}\n")
    figures = r"\[6 tokens, first in \d+\.\d\d s, then [\d,]+\.\d tokens/s; float32 on cpu; cut at the length limit\]\n"
    assert re.fullmatch(figures, err)


def test_several_texts_are_parted_by_a_blank_line_and_named_on_stderr(tiny):
    command, continuation = tiny
    _, out, err = run(*command, "--prompt", "a", "b", "--batch_size", "2")
    assert out == f"{continuation('a')}\n\n{continuation('b')}\n"
    assert err.startswith("Prompt 1: 'a'\nPrompt 2: 'b'\n[12 tokens, ")


def test_without_any_prompt_the_built_in_one_is_named(tiny, monkeypatch):
    command, continuation = tiny
    with open(os.devnull) as nothing:
        monkeypatch.setattr(sys, "stdin", nothing)
        _, out, err = run(*command)
    assert out == f"{continuation(DEFAULT_PROMPTS[0])}\n"
    assert err.startswith(f"Prompt 1: {DEFAULT_PROMPTS[0]!r}\n")


@pytest.mark.parametrize("flags", ["--prompt a", "--warmup 0 --n_iterations 1"])
def test_an_inherited_pipe_is_neither_awaited_nor_read(tiny, open_pipe, flags):
    stdin, feeder = open_pipe
    feeder.write(b"for the next command\n")
    status, _, err = run(*tiny[0], *flags.split())
    assert status == 0
    assert ("add `--prompt -`" in err) == ("--prompt" not in flags)
    assert stdin.readline() == "for the next command\n"


def test_a_silent_pipe_is_named_while_it_is_awaited(tiny, open_pipe, monkeypatch):
    _, feeder = open_pipe
    notes = []

    def feed(line):
        notes.append(line)
        threading.Thread(target=lambda: (feeder.write(b"late"), feeder.close())).start()

    monkeypatch.setattr(standard_input, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(standard_input, "note", feed)
    assert run(*tiny[0])[1] == f"{tiny[1]('late')}\n"
    assert notes == ["Waiting for the prompt on standard input. Pipe one in, or give --prompt TEXT."]


def test_a_timed_run_reads_a_dash_and_prints_short_figures(tiny, tmp_path):
    _, out, _ = piped(b"hello\n", *tiny[0], "--prompt", "-", "--warmup", "0", "--output_dir", str(tmp_path))
    assert json.loads((tmp_path / "results.json").read_text())["input"] == [["hello"]]
    assert re.search(r"\nThroughput \(including tokenization\) = \d+\.\d\d tokens/second\n", out)
    assert max(map(len, out.partition("Stats:")[2].splitlines())) < 80


@pytest.mark.parametrize(
    ("data", "error"),
    [(b"\n", "holds no prompt"), (b"a\xff", "not utf-8 text"), (b"a" * (standard_input.MOST_BYTES + 1), "8 MiB")],
    ids=["empty", "binary", "endless"],
)
def test_bad_standard_input_gets_one_message(tiny, data, error):
    status, out, err = piped(data, *tiny[0])
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert error in err


@pytest.mark.parametrize(
    ("launcher", "flags"),
    [("", "--prompt a"), ("", "--help_all"), ("spawn --world_size 2", "--prompt a --parallel_strategy tp")],
)
def test_a_closed_pipe_ends_the_command_quietly(tiny, launcher, flags):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "optimum_gen", *launcher.split(), *tiny[0], *flags.split()]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert result.returncode == 141
    assert [line for line in result.stderr.splitlines() if not line.startswith(b"DistributedRunner")] == []
