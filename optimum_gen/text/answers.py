"""Splits an answer into reasoning, content and tool calls as it arrives."""

import contextlib
from typing import Protocol

from optimum_gen.results import Delta, ToolCall
from optimum_gen.text.call_reader import CallLog, CallReader
from optimum_gen.text.formats import CallFormat, atoms
from optimum_gen.text.reasoning import Thinking
from optimum_gen.text.scanner import SPACE, CutShortError, Scanner, Waiting, any_but
from optimum_gen.text.tools import Tools

ANY_TEXT = any_but("\0", spaces=False)


class Parser(Protocol):
    log: CallLog
    calls: list[ToolCall]  # those that are whole so far

    def feed(self, text: str, last: bool = False, is_cut: bool = False) -> Delta:
        """With the `last` piece, `is_cut` says that a limit or an end string has ended the text, and not the model."""


class AnswerParser:
    """Reads the text from left to right, and pauses where it ends. So the cuts cannot change the result."""

    def __init__(self, tools: Tools, form: CallFormat, thinking: Thinking | None, is_json: bool = False) -> None:
        """With `is_json`, an answer that does not start with a call is JSON, whose strings may spell any marker."""
        self.log = CallLog(tools, form)
        self.calls = self.log.calls
        self._tools, self._form, self._thinking, self._is_json = tools, form, thinking, is_json
        self._scanner = Scanner()
        self._calls = CallReader(self._scanner, tools, form, self.log)
        self._framing = form.answer_markers
        self._framing_starts = {atoms(marker)[0] for marker in self._framing}
        self._triggers = [each.trigger for each in form.spellings if tools.callable and not each.is_bare]
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._reading = self._read()

    def feed(self, text: str, last: bool = False, is_cut: bool = False) -> Delta:
        self._scanner.add(text, last, is_cut)
        with contextlib.suppress(CutShortError):  # half a call is neither a call nor an answer
            next(self._reading, None)
        delta = Delta("".join(self._reasoning), "".join(self._content))
        self._reasoning.clear()
        self._content.clear()
        return self.log.give(delta)

    def _read(self) -> Waiting[None]:
        scanner = self._scanner
        if thinking := self._thinking:
            yield from scanner.run(SPACE)
            if (yield from scanner.take(thinking.opener)) or thinking.is_open:
                yield from self._read_reasoning(thinking)
            else:
                scanner.at = 0
        if self._tools.callable or self._framing:
            yield from self._read_content()
        while text := (yield from scanner.chunk(ANY_TEXT)) or (yield from scanner.take_character()):
            self._content.append(text)

    def _read_reasoning(self, thinking: Thinking) -> Waiting[None]:
        """From a call's marker on, it is held back: a model may go straight to its calls, and end its turn."""
        scanner, closer = self._scanner, atoms(thinking.closer)[0]
        word = any_but("".join(marker[0] for marker in (closer, *self._triggers)))
        held_from = None
        yield from scanner.run(SPACE)
        while True:
            end = scanner.at
            yield from scanner.run(SPACE)
            if (is_closed := (yield from scanner.ahead(closer))) or not (yield from scanner.peek()):
                break
            if held_from is None and (yield from scanner.ahead(*self._triggers)):
                held_from = end
            if not (yield from scanner.chunk(word)):
                scanner.at += 1
            if held_from is None:
                self._reasoning.append(scanner.since(end))
        if held_from is not None:
            held = scanner.since(held_from).rstrip()
            self._reasoning.append(held if is_closed or scanner.is_cut else self._without_last_calls(held))
        yield from scanner.take(thinking.closer, closer)
        yield from scanner.run(SPACE)

    def _without_last_calls(self, reasoning: str) -> str:
        """Delivers the calls with which the reasoning ends, and returns the rest. An earlier call was only mused on."""
        scanner = Scanner()
        scanner.add(reasoning, last=True, is_cut=True)  # so that only a whole call counts
        start, calls = len(reasoning), []

        def search() -> Waiting[None]:
            nonlocal start, calls
            while (yield from scanner.peek()):
                at, log = scanner.at, CallLog(self._tools, self._form)
                if (yield from CallReader(scanner, self._tools, self._form, log).read(is_first=False)):
                    start = min(start, at)
                    calls += log.calls
                else:
                    scanner.at = max(scanner.at, at + 1)
                    start, calls = len(reasoning), []
                yield from scanner.run(SPACE)

        try:
            next(search(), None)
        except CutShortError:
            return reasoning
        for call in calls:
            self.log.add(call.name, call.arguments)
        return reasoning[:start].rstrip()

    def _read_content(self) -> Waiting[None]:
        """Whitespace next to a call is dropped, but for what parts two texts."""
        scanner, again = self._scanner, self._form.thinking
        markers = [*self._framing, *self._triggers]
        word = any_but("".join(marker[0] for marker in markers))
        gap, has_text, follows_markup = "", False, False
        while True:
            gap += yield from scanner.run(SPACE)
            if not (yield from scanner.peek()):
                self._content.append("" if follows_markup else gap)
                return
            start, is_free = scanner.at, not (self._is_json and has_text)
            if is_free and again and (yield from self._take_framing(again.opener)):
                yield from self._read_reasoning(again)
            elif (yield from self._take_framing(*(self._framing if is_free else self._form.text[1:]))):
                follows_markup = True
            elif is_free and self._tools.callable and (yield from self._calls.read(is_first=not has_text)):
                gap, follows_markup = "", True
            else:
                if scanner.at == start and not (yield from scanner.chunk(word)):
                    scanner.at += 1
                self._content += [gap if has_text or not follows_markup else "", scanner.since(start)]
                gap, has_text, follows_markup = "", True, False

    def _take_framing(self, *markers: str) -> Waiting[str]:
        """A marker may be several tokens. If a limit cuts it behind the first, that part is no answer either."""
        has_begun = bool((yield from self._scanner.ahead(*self._framing_starts)))
        with self._scanner.needing_more(has_begun):
            return (yield from self._scanner.take(*markers))
