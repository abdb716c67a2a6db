"""What an untimed `optimum-gen generate` prints: the text on stdout, and everything else on stderr."""

import sys

from optimum_gen.cli.terminal import note, write_text
from optimum_gen.cli.timing import Timing
from optimum_gen.generator import Generator
from optimum_gen.results import Completion

HEADING_CHARACTERS = 60


class PlainTexts:
    """Each text ends its line, and a blank line parts two. With `has_headings`, stderr names each one's prompt."""

    def __init__(self, has_headings: bool) -> None:
        self._has_headings = has_headings
        self._is_first = True

    def begin(self, number: int, prompt: str) -> None:
        if not self._is_first:
            print(flush=True)
        self._is_first = False
        if self._has_headings:
            rest = "..." if len(prompt) > HEADING_CHARACTERS else ""
            note(f"Prompt {number}: {prompt[:HEADING_CHARACTERS]!r}{rest}")

    def write(self, text: str) -> None:
        write_text(text, sys.stdout)

    def write_all(self, rows: list[tuple[int, str, Completion]]) -> None:
        """For texts that could not be streamed. A row is a prompt's number, the prompt and one of its completions."""
        for number, prompt, completion in rows:
            self.begin(number, prompt)
            self.write(f"{completion.text}\n")


def speed(timing: Timing) -> str:
    """The tokens, the seconds to the first, and the rate of the later ones over all sequences."""
    words = f"{timing.tokens:,} token{'' if timing.tokens == 1 else 's'}, first in {timing.first_token:.2f} s"
    later_tokens, later_seconds = timing.tokens - len(timing.completions), timing.total - timing.earliest_token
    if later_tokens > 0 and later_seconds > 0:
        words += f", then {later_tokens / later_seconds:,.1f} tokens/s"
    return words


def figures(timing: Timing, generator: Generator) -> str:
    parts = [speed(timing), f"{generator.options.precision} on {generator.device.name}"]
    if generator.options.draft_tokens and (stats := generator.session.stats()).drafted:
        parts.append(f"{stats.acceptance_rate:.0%} of draft tokens accepted")
    if any(completion.finish_reason == "length" for completion in timing.completions):
        parts.append("cut at the length limit")
    return f"[{'; '.join(parts)}]"
