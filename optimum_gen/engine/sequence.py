"""The state of a request that generates: its real tokens, on the host. Padding exists only in tensors."""

import copy

from optimum_gen.cache.pages import PageAllocator
from optimum_gen.engine.batch import ON_DEVICE, Results, TokenResult, Work
from optimum_gen.engine.shapes import Span, open_ended_length
from optimum_gen.engine.state import RequestState, RopeLimits
from optimum_gen.params import MASKS, PENALTIES
from optimum_gen.request import Generate, Output, Request
from optimum_gen.results import Completion, FinishReason
from optimum_gen.sampling import faults
from optimum_gen.sampling.bans import BadRuns, Bans, next_of_marker
from optimum_gen.sampling.constraint import Constraint
from optimum_gen.sampling.masks import has_bit, keep_only
from optimum_gen.text.output_text import OutputText
from optimum_gen.text.stopping import EOS_ALIAS
from optimum_gen.text.vocabulary import Vocabulary


class Sequence(RequestState):
    """A prompt that is being continued."""

    def __init__(self, request_id: int, request: Request, vocabulary: Vocabulary, limits: RopeLimits) -> None:
        assert isinstance(request.task, Generate)
        super().__init__(request_id, request)
        params = self.params = request.task.params
        self.streams = request.streams
        self.max_new_tokens = request.task.max_new_tokens
        self.is_beam = params.beams > 1
        # Whether the sampler needs its mask.
        self.is_constrained = bool(params.constraint) or any(getattr(params, name) is not None for name in MASKS)
        self.has_penalties = any(getattr(params, name) for name in PENALTIES)
        self.wants_details = bool(params.logprobs or params.top_logprobs)

        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.num_sampled = 0  # tokens chosen on the device, including those that the host has yet to read
        self.finish_reason: FinishReason | None = None
        self._num_reported = 0  # tokens that have gone up in an output

        self._limits = limits
        self._prefill_stop = len(self.prompt)  # the tokens before this position are prefilled, the others decoded
        self._rope_length = len(self.prompt)  # the sequence's length when its prompt was first prefilled
        self._chunk_stop = self.max_length  # tokens from here on were each computed at their own length

        self._vocabulary = vocabulary
        self._eos_ids, end_strings = vocabulary.ends(params)
        self._text = OutputText(vocabulary, self.prompt, params, end_strings)
        self.may_stop_early = bool(self._eos_ids or end_strings)
        self._watches_text = self.streams or bool(end_strings or params.closing_tokens)

        # Only rank 0 has the grammar. The others get its tokens, and so never hold it up by compiling.
        self._grammar = request.task.grammar
        self._constraint: Constraint | None = None
        # Until min_new_tokens, the device holds back the model's own EOS, and the host bans these.
        self._held_back = self._eos_ids - vocabulary.eos_ids if params.min_new_tokens else frozenset()
        runs = params.bad_words if isinstance(params.bad_words, BadRuns) else BadRuns()
        self._bans = Bans(self.prompt, runs, params.no_repeat_ngram_size or 0)
        self.bans_tokens = bool(runs or params.no_repeat_ngram_size or self._held_back)
        # Whether the host must see each token to say which may follow.
        self.is_restricted = bool(params.constraint or params.closing_tokens) or self._bans.depend_on_text
        # Whether the host wants each token soon after it is sampled. Like EOS, its alias can be noticed later.
        self.needs_host = self.streams or self.is_restricted or any(end != EOS_ALIAS for end in end_strings)

        if request.task.resume_tokens:
            self._resume(request.task.resume_tokens)

    @property
    def length(self) -> int:
        return len(self.prompt) + self.num_sampled

    @property
    def slot_length(self) -> int:
        if self.params.is_open_ended:
            return min(open_ended_length(self.length), self.max_length)
        return self.max_length

    @property
    def num_pending(self) -> int:
        """How many sampled tokens the host has yet to read."""
        return self.num_sampled - len(self.token_ids)

    @property
    def is_fresh(self) -> bool:
        """Whether its next token comes from a prefill step."""
        return self.length == self._prefill_stop

    def sequences(self) -> list["Sequence"]:
        return [self]

    def sampled_after(self, work: Work) -> "Sequence | None":
        return self if work.stop >= self.length else None

    def prefill_span(self) -> Span | None:
        start = self.table.length
        if start >= self._prefill_stop:
            return None
        return Span(start, min(self._prefill_stop, max(self._chunk_stop, start + 1)))

    def cacheable_tokens(self) -> list[int]:
        return (self.prompt + self.token_ids)[:-1]

    def work(self, span: Span) -> Work:
        first = max(span.start - len(self.prompt), 0)
        last = max(span.stop - len(self.prompt), 0)
        tokens = self.prompt[span.start : span.stop] + self.token_ids[first:last]
        return Work(self, span.start, tokens, max(self._rope_length, span.stop))

    def next_work(self, draft: list[int]) -> Work:
        """Its row in a decode step."""
        tokens = [ON_DEVICE if self.num_pending else self.token_ids[-1], *draft]
        return Work(self, self.length - 1, tokens, self.length + len(draft))

    def leave(self) -> None:
        super().leave()
        if self.finished:
            self._constraint = None  # it may be large
            return
        self.num_sampled = len(self.token_ids)  # those still on the device are sampled again, with the same noise
        self._prefill_stop = self.length
        if self._limits.trained_length is not None:
            self._chunk_stop = max(self._limits.trained_length, self._rope_length)

    def accept(self, results: Results, pages: PageAllocator) -> bool:
        if self not in results:
            return False
        for result in results[self]:
            if not self.finished:  # tokens past a stop are discarded
                self.append(result)
        self._prefill_again_if_due()
        return True

    def append(self, result: TokenResult) -> None:
        """Add the next token, and finish if it ends the sequence."""
        if result.token < 0:
            fault = self._constraint.fault if self._constraint else ""
            self.fail(faults.explain(result.token, self.params.constraint, fault))
            return
        self.token_ids.append(result.token)
        self._bans.note(self.token_ids)
        if self.params.logprobs:
            self.logprobs.append(result.logprob)
        if self.params.top_logprobs:
            self.top_logprobs.append(dict(result.alternatives[: self.params.top_logprobs]))
        is_eos = result.token in self._eos_ids
        is_last = is_eos or len(self.token_ids) == self.max_new_tokens
        if self._watches_text or is_last:
            self._text.update(self.token_ids, is_eos, is_last)
        if self._text.stop_string:
            self.finish_reason = "end_string"
        elif is_last:
            chose_eos = is_eos and not self._bans.forces(len(self.token_ids) - 1)
            self.finish_reason = "eos" if chose_eos else "length"
        self.finished = self.finish_reason is not None

    def output(self) -> Output:
        new = slice(self._num_reported, None)
        self._num_reported = len(self.token_ids)
        return Output(
            self.id,
            self._text.take(self.finished),
            self.token_ids[new],
            self.logprobs[new],
            self.top_logprobs[new],
            self.cached_tokens,
            self.finish_reason,
            self._text.stop_string,
            result=[self.completion()] if self.finish_reason and not self.error else None,
            error=self.error,
            reasoning_tokens=self._text.reasoning.num_tokens,
        )

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        return Completion(
            text=self._text.whole,
            token_ids=self.token_ids,
            prompt_token_ids=self.prompt,
            finish_reason=self.finish_reason,
            logprobs=self.logprobs if self.params.logprobs else None,
            top_logprobs=self.top_logprobs if self.params.top_logprobs else None,
            cached_tokens=self.cached_tokens,
            reasoning_tokens=self._text.reasoning.num_tokens,
        )

    def banned_tokens(self) -> set[int]:
        """The tokens that would complete a bad word, repeat an n-gram or end the sequence too soon."""
        if self._closing_token() is not None:
            return set()
        banned = self._bans.after(self.token_ids)
        return banned | self._held_back if self.num_sampled < (self.params.min_new_tokens or 0) else banned

    def fill_mask(self, mask: memoryview) -> None:
        """Leave set only the bits of the tokens that may come next."""
        self._follow_grammar(mask)
        closing = self._closing_token()
        if closing is not None and has_bit(mask, closing):  # a grammar first has a begun character finished
            keep_only(mask, [closing])
        elif self.params.allowed_token_ids:
            keep_only(mask, self.params.allowed_token_ids)

    def _closing_token(self) -> int | None:
        """The next token of the marker that ends the reasoning, once that has spent its budget."""
        budget = self.params.thinking_token_budget
        if budget is None or not self._text.reasoning.has_spent(budget):
            return None
        return next_of_marker(self.params.closing_tokens, self.token_ids)

    def _follow_grammar(self, mask: memoryview) -> None:
        if self._grammar is None:
            return
        if self._constraint is None:
            vocabulary, ends = self._vocabulary, self._eos_ids
            # The grammar knows every EOS, and would take an end that has text for part of the answer.
            foreign = {*vocabulary.eos_ids, vocabulary.tokenizer.eos_token_id} - {*ends, None}
            self._constraint = Constraint(self._grammar, ends, [*foreign, *filter(vocabulary.has_text, ends)])
        self._constraint.fill(mask, self.token_ids)

    def fork(self) -> "Sequence":
        """An independent copy, for a beam that continues another way."""
        twin = copy.copy(self)
        twin.token_ids = list(self.token_ids)
        twin.logprobs = list(self.logprobs)
        twin._text = self._text.fork()
        return twin

    def _resume(self, tokens: tuple[int, ...]) -> None:
        """Take up another engine's tokens as if it had been preempted there, so the next token has its own noise.

        Its outputs repeat the text of these tokens, but not the tokens. Their log-probabilities are not known here.
        """
        for token in tokens:
            self.num_sampled += 1
            self.append(TokenResult(token))
            self._prefill_again_if_due()
        self._num_reported = len(tokens)
        self.leave()

    def _prefill_again_if_due(self) -> None:
        """Some models change every position's RoPE once a sequence passes a length, which outdates its KV cache."""
        if self.length - 1 == self._limits.reread_length:
            self._prefill_stop = self._rope_length = self.length
            self._chunk_stop = self.max_length
            self.table.length = 0
