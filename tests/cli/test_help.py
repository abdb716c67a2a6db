"""What a newcomer types first: --help and --version."""

import re
import shlex

import pytest

import optimum_gen
from optimum_gen.cli.commands import COMMANDS, SCRIPTS, parser_of
from optimum_gen.cli.main import EXAMPLES, main, run

TWO_SCREENS = 60  # lines


@pytest.fixture
def shown(capsys, monkeypatch):
    """What a command or a script prints for a flag, on a terminal of 80 columns."""
    monkeypatch.setenv("COLUMNS", "80")

    def shown(name, flag):
        with pytest.raises(SystemExit) as end:
            run(SCRIPTS.get(name, name), [flag])
        assert end.value.code == 0
        return capsys.readouterr().out

    return shown


@pytest.mark.parametrize("name", [*COMMANDS, *SCRIPTS])
def test_help_is_short_and_help_all_has_every_flag(name, shown):
    short, whole = shown(name, "--help"), shown(name, "--help_all")
    assert short.startswith(f"usage: {name if name in SCRIPTS else f'optimum-gen {name}'} ")
    assert "\nexamples:\n" in short
    assert "--help_all" in short
    assert len(short.splitlines()) <= TWO_SCREENS
    listed = [action for action in parser_of(name)._actions if action.help != "==SUPPRESS=="]
    assert [flag for action in listed for flag in action.option_strings[:1] if flag not in whole] == []
    assert shown(name, "-h") == shown(name, "--hel") == short
    assert shown(name, "--help-all") == whole


@pytest.mark.parametrize(
    "example", [*EXAMPLES, *(each for name in [*COMMANDS, *SCRIPTS] for each in parser_of(name).examples)]
)
def test_an_example_parses(example):
    words = shlex.split(example.rpartition("| ")[2])
    _, name, *arguments = words[1:] if "=" in words[0] else words
    if name == "spawn":
        arguments = arguments[:2]
    if arguments[:1] != ["ls"]:
        assert parser_of(name).parse_args(arguments)


def test_version_and_the_list_of_commands(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"optimum-gen {optimum_gen.__version__}\n"
    assert main(["--help"]) == 0
    assert re.findall(r"^  (\w+)  ", capsys.readouterr().out, re.MULTILINE) == list(COMMANDS)
    assert main(["genrate"]) == 2
    assert capsys.readouterr().err.endswith("error: unknown command 'genrate'. Did you mean generate?\n")
