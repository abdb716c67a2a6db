"""What needs no server process."""

import importlib.util
import socket
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from optimum_gen import SamplingParams
from optimum_gen.cli import serve
from optimum_gen.cli.main import main
from optimum_gen.server.choices import Choice, finite
from optimum_gen.server.errors import ApiError
from optimum_gen.server.request_parser import require_few_logprobs
from optimum_gen.text.spelling import Offsets, Spelling
from support.checkpoints import byte_tokenizer


@pytest.fixture(autouse=True)
def without_a_key(monkeypatch):
    monkeypatch.delenv(serve.KEY_VARIABLE, raising=False)


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from optimum_gen.cli.serve import build_parser; print(build_parser().format_help_all()); "
        "assert not {'torch', 'transformers', 'fastapi', 'uvicorn', 'pydantic'} & sys.modules.keys()"
    )
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert (
        "--max_queue" in shown
        and "(default: 8; on a card, what fits" in " ".join(shown.split())
        and "(default: 1)" not in shown
    )


def test_the_http_side_leaves_torch_for_the_device_to_import():
    code = "import sys, optimum_gen.server.lifecycle; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_flag_wins_over_the_variable_and_the_key_is_not_shown(monkeypatch):
    def settings(*flags):
        return serve.read_settings(serve.build_parser().parse_args(["org/model", *flags]))

    assert (settings().api_key, settings().host, settings().served_model_name) == (None, "127.0.0.1", "org/model")
    monkeypatch.setenv(serve.KEY_VARIABLE, "from-the-variable")
    assert settings().api_key == "from-the-variable"
    assert settings("--api_key", "from-the-flag").api_key == "from-the-flag"
    assert "from-the" not in repr(settings())


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--api_key", ""], "API key"),
        (["--api_key", "secret\n"], "API key"),
        (["--port", "65536"], "--port"),
        (["--allowed_origins", "https://example.com/"], "--allowed_origins"),
        (["--lora_modules", "no-such-folder=."], "the model's name"),
        (["--max_queue", "-1"], "--max_queue"),
        (["--skip_warm_up", "--warm_up_scoring"], "Give one of them"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_looked_for(flags, named, capsys):
    assert main(["serve", "no-such-folder", *flags]) == 2
    message = capsys.readouterr().err
    assert named in message and "secret" not in message


def test_a_taken_port_is_refused_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "no-such-folder", "--port", str(taken.getsockname()[1])]) == 2
    assert "Choose another --host or --port" in capsys.readouterr().err


def test_a_missing_extra_is_named(monkeypatch, capsys):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "uvicorn" else find_spec(name))
    assert main(["serve", "no-such-folder"]) == 2
    assert "needs uvicorn. Run `pip install 'fastapi>=" in capsys.readouterr().err


def test_log_probabilities_fit_json():
    assert list(map(finite, [-1.5, 0.0, float("-inf"), float("nan")])) == [-1.5, 0.0, -9999.0, -9999.0]


def test_the_log_probabilities_of_one_answer_are_limited():
    scored = Choice([5] * 4095, SamplingParams(max_new_tokens=1, logprobs=True, top_logprobs=1), prompt_alternatives=1)
    require_few_logprobs([scored] * 128, "logprobs")  # the largest batch that lm-eval can send
    with pytest.raises(ApiError, match="logprobs could take 1056768"):
        require_few_logprobs([scored] * 129, "logprobs")


def test_byte_level_tokens_spell_their_bytes():
    tokenizer, text = byte_tokenizer(), "".join(map(chr, range(0x800))) + "€😀<user>"
    spelling = Spelling(tokenizer, [])
    assert b"".join(map(spelling.bytes_of, tokenizer(text)["input_ids"])) == text.encode()
    assert len({spelling.name(token) for token in range(len(tokenizer))}) == len(tokenizer)
    assert spelling.bytes_of(len(tokenizer)) == b""


def test_sentencepiece_tokens_keep_their_spaces_and_offsets_skip_what_the_tokenizer_added():
    pieces = ["<s>", "▁", "a", "▁a", "é", "<0xC3>", "<0xBC>"]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    spelling, tokens = Spelling(tokenizer, [0]), [0, *tokenizer("aéü a")["input_ids"]]
    assert list(map(spelling.name, tokens)) == ["<s>", " a", "é", "bytes:\\xc3", "bytes:\\xbc", " a"]
    offsets = Offsets(spelling)
    assert offsets.of_prompt(tokens, "aéü a") == [0, 0, 1, 2, 2, 3]
    assert offsets.of_generated([3, 0, 5]) + offsets.of_generated([6, 2]) == [5, 7, 7, 7, 8]
