"""The guides' examples need large models or clusters, so they are checked without being run."""

import ast
import re

import pytest

from optimum_gen.cli import spawn
from optimum_gen.cli.commands import COMMANDS, SCRIPTS, parser_of
from support.checkpoints import ROOT
from support.examples import FENCE, examples_of

GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))
each_guide = pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)


def parse(arguments):
    """Raises InputError, unless `optimum-gen` takes these arguments."""
    command, *flags = arguments
    if command == "spawn":
        _, program = spawn._parse_up_to_program(flags)
        if program[0] in COMMANDS:
            parse(program)
    else:
        assert command in COMMANDS
        parser_of(command).parse_args(flags)


@pytest.fixture(scope="module")
def known_flags():
    parsers = [parser_of(name) for name in (*COMMANDS, *SCRIPTS)]
    return {flag for parser in parsers for flag in parser._option_string_actions}


@each_guide
def test_every_example_parses(guide):
    examples = examples_of(guide)
    assert examples
    for example in examples:
        if example.language == "python":
            ast.parse(example.text)
        elif example.arguments:
            parse(example.arguments)


@each_guide
def test_every_flag_in_the_prose_exists(guide, known_flags):
    spans = re.findall(r"`([^`]+)`", FENCE.sub("", guide.read_text()))
    flags = {flag for span in spans for flag in re.findall(r"(?<![\w-])--[\w-]+", span)}
    assert flags <= known_flags
