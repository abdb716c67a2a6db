"""Flags as people from other runners spell them, and what ends a command before or after its work."""

import contextlib
import importlib
import json
import re

import pytest

from optimum_gen import InputError
from optimum_gen.cli import generate
from optimum_gen.cli.main import main
from optimum_gen.keywords import foreign
from support.checkpoints import save_tiny


def parse(*arguments):
    return generate.build_parser().parse_args(arguments)


@pytest.mark.parametrize("command", ["generate", "spawn", "eval", "serve", "run_lm_eval"])
def test_every_flag_takes_hyphens(command):
    parser = importlib.import_module(f"optimum_gen.cli.{command}").build_parser()
    if command == "eval":
        parser = parser._actions[-1].choices["run"]
    for flag, action in parser._option_string_actions.items():
        assert repr(action) in repr(parser._parse_optional(flag.replace("_", "-")))


def test_abbreviations_and_values_survive():
    texts = ["--max-new-tokens is a flag", "a-b", "-5"]
    args = parse("a-model", "--max-new", "3", "--end-strings=--top-k", "--no-ignore-eos", "--prompt", *texts)
    assert (args.model, args.max_new_tokens, args.end_strings) == ("a-model", 3, ["--top-k"])
    assert (args.ignore_eos, args.prompt) == (False, texts)
    args = parse("--see", "5", "--token=t", "--st", "--cache_t", "64")
    assert (args.seed, args.token, args.stream, args.cache_tokens) == (5, "t", True, 64)
    assert parse("--no-i").ignore_eos is False
    assert parse("--", "--top-k").model == "--top-k"
    with pytest.raises(InputError, match="ambiguous"):
        parse("--max-", "3")


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("serve m --max-seq-len 9", "--max-seq-len here. Use --max_length."),
        ("generate m --tensor-parallel-size=2", "optimum-gen spawn --world_size N"),
        ("generate m -tp 2", "optimum-gen spawn --world_size N"),
        ("generate m --enable-auto-tool-choice", "--tool_format"),
        ("generate m --torch-dtype auto", "Use --dtype."),
        ("generate m --max-tokens 3", "Use --max_new_tokens."),
        ("eval --dtype bfloat16", "--model_args"),
        ("generate m --unheard-of", "unrecognized arguments: --unheard-of"),
        ("--local_rank=0 generate m --stop x", "Use --end_strings."),
    ],
)
def test_other_runners_flags_get_our_spelling(arguments, remedy, capsys):
    assert main(arguments.split()) == 2
    assert remedy in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_schema_file_is_read_as_it_was_saved(encoding, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"const": "é"}', encoding)
    assert parse("--json_schema", str(path)).json_schema == '{"const": "é"}'


def test_a_schema_files_encoding_is_not_guessed(tmp_path):
    (path := tmp_path / "schema.json").write_text('{"const": "é"}', "utf-16-be")  # which writes no byte-order mark
    with pytest.raises(InputError, match=r"schema\.json, line 1: .*Save it as UTF-8"):
        parse("--json_schema", str(path))


def test_advice_names_only_flags_that_exist():
    named = re.findall(r"--[\w-]+", " ".join(foreign.ADVICE))
    assert set(named) - generate.build_parser()._option_string_actions.keys() == {"--world_size"}


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("tiny"))
    (folder / "in.jsonl").write_text(json.dumps({"prompt": "a"}))
    return ["generate", str(folder), "-d", "cpu", "--max_new_tokens", "2", "--warmup", "0"]


@pytest.mark.parametrize("flags", ["--n_iterations 1", "--stream", "--prompt_file {}/in.jsonl"])
def test_a_full_disk_behind_standard_output_gets_one_message(command, flags, capsys):
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):  # closing it must not fail either
        assert main([*command, *flags.format(command[1]).split()]) == 2
    assert capsys.readouterr().err.endswith("error: Cannot write the output: No space left on device.\n")


@pytest.mark.parametrize("number", [2**31, 10**400], ids=["large", "beyond-float"])
@pytest.mark.parametrize("flag", ["--simulate_dyn_prompt", "--max_new_tokens", "--batch_size", "--bucket_size"])
def test_a_huge_number_gets_one_message(command, flag, number, capsys):
    assert main([*command, flag, str(number)]) == 2
    assert capsys.readouterr().err.splitlines()[-1].startswith("error: ")
