"""A command's two help screens: `--help` has examples and the common flags, and `--help_all` has every flag."""

import argparse
import textwrap
from collections.abc import Collection, Sequence
from typing import Any

HELP_FLAGS = ("--help", "--help_all")
HELP_COLUMN = 30


class _Formatter(argparse.HelpFormatter):
    """Wraps prose to the terminal, and leaves indented lines alone, so that an example can be pasted."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=HELP_COLUMN)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        wrapper = textwrap.TextWrapper(width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
        return "\n".join(line if line.startswith("  ") else wrapper.fill(line) for line in text.splitlines())

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(" ".join(text.split()), width, break_on_hyphens=False)


class _ShowAllFlags(argparse.Action):
    def __call__(self, parser: Any, *_: Any, **__: Any) -> None:
        print(parser.format_help_all(), end="")
        parser.exit()


class HelpScreens(argparse.ArgumentParser):
    """`examples` are lines for a shell. `common` names the flags that `--help` shows; without it, it shows all."""

    def __init__(self, *, examples: Sequence[str] = (), common: Collection[str] = (), **keywords: Any) -> None:
        keywords.update(formatter_class=_Formatter, add_help=False)  # also over those of lm-eval's subcommands
        super().__init__(**keywords)
        self.examples = examples
        self.common = common
        self.add_argument("-h", "--help", action="help", help="show examples and the common flags")
        self.add_argument("--help_all", action=_ShowAllFlags, nargs=0, default=argparse.SUPPRESS, help="show all flags")

    def format_help(self) -> str:
        if not self.common:
            return self.format_help_all()
        formatter = self._begin_screen()
        positional = [action for action in self._actions if not action.option_strings]
        formatter.start_section("common flags")
        formatter.add_arguments([*positional, *(self._option_string_actions[flag] for flag in self.common)])
        formatter.end_section()
        shown = [action for action in self._actions if action.option_strings and action.help != argparse.SUPPRESS]
        formatter.add_text(f"--help_all lists all {len(shown)} flags. A flag may be written with hyphens, too.")
        return formatter.format_help()

    def format_help_all(self) -> str:
        formatter = self._begin_screen()
        for group in self._action_groups:
            formatter.start_section(group.title)
            formatter.add_text(group.description)
            formatter.add_arguments(group._group_actions)
            formatter.end_section()
        formatter.add_text(self.epilog)
        return formatter.format_help()

    def _begin_screen(self) -> argparse.HelpFormatter:
        formatter = self._get_formatter()
        formatter.add_usage(self.usage, self._actions, self._mutually_exclusive_groups)
        formatter.add_text(self.description)
        if self.examples:
            formatter.add_text("examples:\n" + textwrap.indent("\n".join(self.examples), "  "))
        return formatter
