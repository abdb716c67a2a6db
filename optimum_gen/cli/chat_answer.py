"""Prints one answer of a chat as it is generated: the answer on stdout, and the reasoning and figures on stderr."""

import contextlib
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from optimum_gen.cli import one_pass
from optimum_gen.cli.chat_history import Turn
from optimum_gen.cli.terminal import harmless, note, write_aside, write_text
from optimum_gen.cli.timing import Timing
from optimum_gen.generator import Generator
from optimum_gen.results import Completion, Delta


@dataclass
class Answer:
    """An answer as far as it has been printed."""

    content: str = ""
    reasoning: str = ""


class Answerer:
    def __init__(self, generator: Generator, shows_reasoning: bool, is_interactive: bool) -> None:
        self.generator = generator
        self._shows_reasoning, self._is_interactive = shows_reasoning, is_interactive
        self._open_part: str | None = None  # "reasoning" or "content", while its last line is unfinished

    def answer(self, turn: Turn, is_stopped: Callable[[], bool] = lambda: False) -> Answer:
        """`is_stopped` is asked between steps. Leaving in mid-step would cost the KV cache and the graphs."""
        answer, parser = Answer(), turn.chat.parser()
        started, first_token, completion = time.perf_counter(), None, None
        try:
            with contextlib.closing(self.generator.steps([turn.request])) as steps:
                for outputs in steps:
                    for _, output in outputs:
                        first_token = first_token or time.perf_counter() - started
                        self._show(parser.feed(output.text), answer)
                        if output.is_last:
                            [completion] = output.unwrap()
                    if is_stopped():
                        break
            if completion is not None:
                self._show(turn.chat.last_delta(parser, completion), answer)
        finally:
            self._end_part()
        if completion is None or first_token is None:
            note("[stopped]")
        else:
            timing = Timing([completion], first_token, 0.0, time.perf_counter() - started, first_token)
            note(self._figures(completion, timing))
        return answer

    def _show(self, delta: Delta, answer: Answer) -> None:
        if delta.reasoning:
            self._begin_part("reasoning")
            answer.reasoning += delta.reasoning
            if self._shows_reasoning:
                write_aside(delta.reasoning)
        if delta.content:
            self._begin_part("content")
            answer.content += delta.content
            # Even through a pipe, as to `tee`, an interactive chat ends on a terminal.
            write_text(harmless(delta.content) if self._is_interactive else delta.content, sys.stdout)

    def _begin_part(self, part: str) -> None:
        if part != self._open_part:
            self._end_part()
            self._open_part = part
            if part == "reasoning":
                note("[thinking]")

    def _end_part(self) -> None:
        part, self._open_part = self._open_part, None
        if part == "content":
            print(flush=True)
        elif part == "reasoning" and self._shows_reasoning:
            note("\n[end of thinking]\n")

    def _figures(self, completion: Completion, timing: Timing) -> str:
        used, context = len(completion.prompt_token_ids) + timing.tokens, self.generator.processor.max_length
        parts = [one_pass.speed(timing), f"context {used:,} of {context:,}"]
        if completion.cached_tokens:
            parts[-1] += f", {completion.cached_tokens:,} cached"
        if completion.finish_reason == "length":
            parts.append("cut, since the context is full" if used >= context else "cut by --max_new_tokens")
        return f"[{'; '.join(parts)}]"
