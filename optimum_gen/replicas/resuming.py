"""A text that goes on from the tokens that another replica made."""

import functools
from collections.abc import Callable

from optimum_gen.engine.sequence import Sequence, Vocabulary
from optimum_gen.engine.state import RequestState, TokenResult
from optimum_gen.errors import GenerationError
from optimum_gen.params import SamplingParams


class Resumed(Sequence):
    """As if it had been set aside: its tokens are read as a prompt, and the next one has the noise of its index."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        streams: bool,
        known: list[int],
        lengths: tuple[int | None, int | None],
        vocabulary: Vocabulary,
    ) -> None:
        """`lengths` are the architecture's `trained_length` and `reread_length`."""
        super().__init__(prompt, params, vocabulary, streams)
        self._recipe = functools.partial(Resumed, prompt, params, streams, known, lengths)
        trained_length, reread_length = lengths
        for token in known:
            self.num_sampled += 1
            self.accept(TokenResult(token))
            if self.length - 1 == reread_length:
                self.read_again()
        self.leave(trained_length)

    def recipe(self) -> Callable[[Vocabulary], RequestState]:
        return self._recipe


class Repeated(Sequence):
    """For a model without a family, which starts only from a prompt. It runs alone, so it makes the same tokens."""

    known: list[int]

    def accept(self, result: TokenResult) -> None:
        if self.known[len(self.token_ids) :][:1] in ([], [result.token]):
            super().accept(result)
        else:
            self.fail(GenerationError("Its replica died, and the next one made other tokens than those already sent."))
