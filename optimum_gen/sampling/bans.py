"""The tokens that may not come next. Both kinds are looked up, so a step's cost does not grow with the text."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple


class StepRules(NamedTuple):
    """Tokens that are banned or forced at one step, by the number of tokens generated before it."""

    banned: Mapping[int, frozenset[int]] = {}
    forced: Mapping[int, frozenset[int]] = {}
    vocab_size: int = 0

    def __bool__(self) -> bool:
        return bool(self.banned or self.forced)


class BadRuns(tuple[tuple[int, ...], ...]):
    """Bad words as runs of tokens. Requests with the same words share one, and so its index."""

    steps = StepRules()

    def __bool__(self) -> bool:
        """Whether it bans anything."""
        return len(self) > 0 or bool(self.steps)

    def with_steps(self, steps: StepRules) -> "BadRuns":
        if not steps and not self.steps:
            return self
        twin = BadRuns(self)
        twin.steps = steps
        return twin

    @functools.cached_property
    def last_tokens(self) -> dict[int, dict[tuple[int, ...], set[int]]]:
        """By the number of tokens before them, and then by those tokens."""
        index: dict[int, dict[tuple[int, ...], set[int]]] = {}
        for run in self:
            index.setdefault(len(run) - 1, {}).setdefault(run[:-1], set()).add(run[-1])
        return index


class Bans:
    """Counts the prompt, as transformers does. Beams share one: it notes where any of them had an n-gram."""

    def __init__(self, prompt: list[int], runs: BadRuns, ngram_size: int) -> None:
        self._prompt, self._runs, self._size = prompt, runs.last_tokens, ngram_size
        self._steps = runs.steps
        self.depend_on_text = bool(ngram_size or runs.steps) or any(self._runs)

    def forces(self, step: int) -> bool:
        """Whether the token after `step` generated ones is not the model's choice."""
        return step in self._steps.forced

    def note(self, generated: list[int]) -> None:
        """Call it after each new token."""
        start = len(self._prompt) + len(generated) - self._size
        if self._size and start >= 0:
            self._starts[hash(self._cut(generated, start, self._size - 1))].add(start)

    def after(self, generated: list[int]) -> set[int]:
        step = len(generated)
        if self.forces(step):
            return set(range(self._steps.vocab_size)) - self._steps.forced[step]
        length, banned = len(self._prompt) + step, set(self._steps.banned.get(step, ()))
        for count, last_tokens in self._runs.items():
            if count <= length:
                banned.update(last_tokens.get(self._cut(generated, length - count, count), ()))
        if 0 < self._size <= length:
            head = self._cut(generated, length - self._size + 1, self._size - 1)
            ngrams = (self._cut(generated, start, self._size) for start in self._starts.get(hash(head), ()))
            banned.update(ngram[-1] for ngram in ngrams if ngram and ngram[:-1] == head)
        return banned

    @functools.cached_property
    def _starts(self) -> defaultdict[int, set[int]]:
        """Where n-grams start, by a hash of all but their last token: whole keys would take n times the memory."""
        starts, last_tokens = defaultdict(set), defaultdict[int, dict[int, int]](dict)
        for start in range(len(self._prompt) - self._size + 1):
            key, last = hash(self._cut([], start, self._size - 1)), self._prompt[start + self._size - 1]
            starts[key].add(last_tokens[key].setdefault(last, start))  # a repeated n-gram counts once
        return starts

    def _cut(self, generated: list[int], start: int, count: int) -> tuple[int, ...]:
        """Part of the prompt and the generated tokens, without joining the two."""
        own = start - len(self._prompt)
        return (*self._prompt[start : start + count], *generated[max(own, 0) : max(own + count, 0)])


def next_of_marker(marker: tuple[int, ...], generated: list[int]) -> int:
    """The token that carries on with `marker`, whose first tokens may be the last of `generated`."""
    written = max(count for count in range(len(marker)) if not count or tuple(generated[-count:]) == marker[:count])
    return marker[written]
