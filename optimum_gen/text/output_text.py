"""The text of one sequence, made as its tokens arrive."""

import copy

from optimum_gen.params import SamplingParams
from optimum_gen.text.detokenizer import Detokenizer, text_before
from optimum_gen.text.stopping import EndStrings
from optimum_gen.text.vocabulary import Vocabulary


class OutputText:
    """A detokenizer joined to the search for end strings. It runs in the engine, so a match stops at its own token."""

    def __init__(self, vocabulary: Vocabulary, prompt: list[int], params: SamplingParams, end_strings: list[str]):
        self._params = params
        shown = vocabulary.showing(params)
        self._special_tokens = vocabulary.special_tokens
        self._hidden_tokens = shown.special_tokens
        self._ends = EndStrings(end_strings, params.include_end_string, self._hidden_tokens)
        self._detokenizer: Detokenizer | None = None
        if vocabulary.tokenizer is not None:
            before = text_before(prompt, params)
            self._detokenizer = Detokenizer(vocabulary.tokenizer, before, shown.has_text, skips=shown is vocabulary)
        self._num_decoded = 0

    @property
    def whole(self) -> str:
        return self._ends.text

    @property
    def stop_string(self) -> str | None:
        """The end string that the text has reached, if any."""
        return self._ends.found

    def update(self, token_ids: list[int], ends_in_eos: bool, is_last: bool) -> None:
        """Decode those of the generated `token_ids` that are new."""
        if self._detokenizer is None:
            return
        count = len(token_ids)
        if ends_in_eos and not self._shows_end(token_ids[-1]):
            count -= 1
        new = token_ids[self._num_decoded : count]
        self._num_decoded = count
        may_end = not self._params.hold_end_strings or len(token_ids) > (self._params.min_new_tokens or 0)
        self._ends.add(self._detokenizer.push(new), may_end=may_end)
        if new and new[-1] in self._hidden_tokens and not self._ends.found:
            self._ends.add(self._hidden_tokens[new[-1]], is_special=True, may_end=may_end)
        if is_last and not self._ends.found:
            self._ends.add(self._detokenizer.flush(), may_end=may_end)

    def take(self, is_finished: bool) -> str:
        """The text that has become final since the last call."""
        return self._ends.take(is_finished)

    def fork(self) -> "OutputText":
        twin = copy.copy(self)
        twin._ends = self._ends.fork()
        twin._detokenizer = copy.copy(self._detokenizer)
        return twin

    def _shows_end(self, token: int) -> bool:
        is_kept = token in self._special_tokens and token not in self._hidden_tokens
        return self._params.include_end_string and (is_kept or token in (self._params.stop_token_ids or ()))
