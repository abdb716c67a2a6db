"""The text of one sequence, made as its tokens arrive."""

import copy

from optimum_gen.params import SamplingParams
from optimum_gen.text.detokenizer import Detokenizer, text_before
from optimum_gen.text.framing import FramingFilter
from optimum_gen.text.reasoning_tracker import Piece, ReasoningTracker
from optimum_gen.text.stopping import EndStrings
from optimum_gen.text.vocabulary import Vocabulary


class OutputText:
    """A detokenizer joined to the search for end strings. It runs in the engine, so a match stops at its own token.

    Only the answer is searched, and not the reasoning before it or the markers around it.
    """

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
        self.reasoning = ReasoningTracker(params.reasoning_start, params.reasoning_end)
        # An end string that spells a whole marker means that marker.
        unnamed = [marker for marker in params.framing if not any(marker in end for end in end_strings)]
        self._framing = FramingFilter(unnamed if end_strings else ())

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
        may_end = not self._params.hold_end_strings or len(token_ids) > (self._params.min_new_tokens or 0)
        while self._num_decoded < count:
            # Until the answer begins, tokens are decoded one by one, so that those of the reasoning can be counted.
            stop = count if self.reasoning.is_in_answer else self._num_decoded + 1
            new = token_ids[self._num_decoded : stop]
            self._num_decoded = stop
            self._add(Piece(self._detokenizer.push(new)), may_end)
            if new[-1] in self._hidden_tokens:
                self._add(Piece(self._hidden_tokens[new[-1]], is_special=True), may_end)
            # Some tokenizers decode a forced marker with a space in it. It must not be forced again and again.
            closing = self._params.closing_tokens
            if closing and tuple(token_ids[max(stop - len(closing), 0) : stop]) == closing:
                self.reasoning.close()
        if is_last:
            self._add(Piece(self._detokenizer.flush()), may_end)
            self._search(self._framing.sort(self.reasoning.release()), may_end)
            self._search(self._framing.release(), may_end)

    def take(self, is_finished: bool) -> str:
        """The text that has become final since the last call."""
        return self._ends.take(is_finished)

    def fork(self) -> "OutputText":
        twin = copy.copy(self)
        twin._ends = self._ends.fork()
        twin._detokenizer = copy.copy(self._detokenizer)
        twin.reasoning = copy.copy(self.reasoning)
        twin._framing = copy.copy(self._framing)
        return twin

    def _add(self, piece: Piece, may_end: bool) -> None:
        self._search(self._framing.sort(self.reasoning.sort(piece, self._num_decoded)), may_end)

    def _search(self, pieces: list[Piece], may_end: bool) -> None:
        for piece in pieces:
            if self._ends.found:
                return
            if piece.is_answer:
                self._ends.add(piece.text, piece.is_special, may_end)
            elif not piece.is_special:
                self._ends.add_unsearched(piece.text)

    def _shows_end(self, token: int) -> bool:
        is_kept = token in self._special_tokens and token not in self._hidden_tokens
        return self._params.include_end_string and (is_kept or token in (self._params.stop_token_ids or ()))
