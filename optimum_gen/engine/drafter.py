"""Decides when the batch speculates, and follows each row until it leaves its draft."""

from optimum_gen.engine.buckets import Buckets, Shape, Span
from optimum_gen.engine.sequence import Chunk, Request, Sequence
from optimum_gen.engine.speculation import PromptLookup, best_width
from optimum_gen.family import Architecture

# Reading the weights once takes as long as the arithmetic for about this many tokens.
CPU_STEP_OVERHEAD, CARD_STEP_OVERHEAD = 6, 150


class Drafter:
    """One model step gives logits for a row's last token and for each draft token. They are used a column at a time."""

    def __init__(self, architecture: Architecture, on_cpu: bool) -> None:
        self.drafted = self.accepted = 0  # tokens, ever
        self._step_overhead = CPU_STEP_OVERHEAD if on_cpu else CARD_STEP_OVERHEAD
        # Beyond this, keys depend on the length at which they are read, which a draft would change.
        lengths = [kind.rope.trained_length for kind in architecture.layers if kind.rope and kind.rope.trained_length]
        self._longest = min(lengths, default=architecture.context_length)
        self._lookups: dict[Request, PromptLookup] = {}
        self._drafts: dict[Request, list[int]] = {}
        self._column = 0

    def propose(
        self, sequences: list[Sequence], buckets: Buckets, capacity: int
    ) -> tuple[Shape, dict[int, Chunk]] | None:
        """The step that checks drafts for these rows, unless a plain decode step promises more."""
        if not buckets.draft_tokens or any(sequence.width > 1 for sequence in sequences):
            return None
        drafts = []
        for sequence in sequences:
            if sequence not in self._lookups:
                self._lookups[sequence] = PromptLookup(sequence.prompt)
            room = min(sequence.max_length - 1, capacity - 1, self._longest) - sequence.length
            drafts.append(self._lookups[sequence].draft(sequence.token_ids, max(min(buckets.draft_tokens, room), 0)))
        width = best_width(drafts, buckets.draft_widths, buckets.slots, self._step_overhead)
        if width == 1:
            return None
        self._column, chunks = 0, {}
        for sequence, draft in zip(sequences, drafts, strict=True):
            tokens = self._drafts[sequence] = draft.tokens[: width - 1]
            span = Span(sequence.length - 1, sequence.length + len(tokens))
            chunks[sequence.slots[0]] = Chunk(span, [sequence.token_ids[-1], *tokens], span.stop)
            self.drafted += len(tokens)
        shape = buckets.decode_shape(max(chunk.length for chunk in chunks.values()), capacity)
        return shape._replace(kind="draft", width=width), chunks

    def next_column(self) -> int:
        self._column += 1
        return self._column - 1

    def still_agreeing(self) -> list[Sequence]:
        """The rows whose newest token is the drafted one, so that the next column's logits are theirs already."""
        agreeing = [
            sequence
            for sequence, draft in self._drafts.items()
            if isinstance(sequence, Sequence) and draft[self._column - 1 : self._column] == sequence.token_ids[-1:]
        ]
        self._drafts = {sequence: self._drafts[sequence] for sequence in agreeing}
        self.accepted += len(agreeing)
        return agreeing

    def forget(self, request: Request) -> None:
        self._lookups.pop(request, None)
        self._drafts.pop(request, None)
