"""The device's side of choosing tokens: the last logits, what each row has seen, and the tokens not yet read."""

from collections.abc import Collection, Mapping
from functools import partial

import torch
from torch import Tensor

from optimum_gen.engine import noise, sampling
from optimum_gen.engine.beam import Option
from optimum_gen.engine.programs import Programs, weakly
from optimum_gen.engine.sequence import Sequence, TokenResult
from optimum_gen.parallel.group import Group


class Picker:
    """Each model step ends in `take_likeliest`. `sample` picks again, for batches that want more than that.

    Picked tokens feed the next step on the device, and pile up in `history`, a row per turn, until they are read.
    """

    def __init__(self, programs: Programs, group: Group, slots: int, vocab_size: int, eos_ids: Collection[int]) -> None:
        self.programs, self.group, self.slots, self.vocab_size = programs, group, slots, vocab_size
        device = self.device = programs.device
        where, turns = device.torch_device, device.read_interval
        self.tokens = torch.zeros(slots, dtype=torch.long, device=where)
        self.logits = torch.zeros(slots, vocab_size, device=where)
        self.seen = torch.zeros(slots, vocab_size, dtype=torch.bool, device=where)
        self.banned = torch.zeros(slots, vocab_size, dtype=torch.bool, device=where)
        self.history = torch.zeros(turns, slots, dtype=torch.long, device=where)
        self.details = torch.zeros(turns, slots, sampling.description_width(vocab_size), device=where)
        self._has_bans = False
        self._token_ids = torch.arange(vocab_size, device=where)
        self._is_eos = self._flags({0: eos_ids}, rows=1)[0].to(where)
        self._halves = noise.token_halves(vocab_size).to(where)
        self._pick, self._rank = device.compile(sampling.pick), device.compile(sampling.rank)
        self.describe = device.compile(sampling.describe)

    def set_seen(self, slot: int, tokens: Collection[int]) -> None:
        """Start a slot's repetition penalty from these tokens."""
        flags = self._flags({0: tokens}, rows=1)
        self.programs.run("penalty reset", partial(self.seen.index_copy_, 0), torch.tensor([slot]), flags)

    def set_banned(self, tokens: Mapping[int, Collection[int]]) -> None:
        self.programs.run("bans", self.banned.copy_, self._flags(tokens, self.slots))
        self._has_bans = any(tokens.values())

    def set_tokens(self, tokens: Mapping[int, int]) -> None:
        """Feed these slots a token that the host chose."""
        chosen = torch.tensor([tokens.get(slot, -1) for slot in range(self.slots)])
        self.programs.run("token choice", weakly(self._override), chosen)

    def sample(self, sequences: Mapping[int, Sequence], candidates: int, turn: int) -> None:
        """Replace the last step's tokens in these slots by ones picked with each sequence's settings."""
        function, inputs = weakly(self._sample, candidates), (*self._settings(sequences), torch.tensor([turn]))
        self.programs.run(f"sampler over {candidates}", function, *inputs, capture=self._captures)

    def options(self, beams: Mapping[int, Sequence], count: int) -> dict[int, list[Option]]:
        """The best next tokens of each of these beams. The host waits for the device here."""
        for slot, beam in beams.items():
            if beam.params.repetition_penalty != 1.0:
                self.set_seen(slot, beam.prompt + beam.token_ids)
        function = weakly(self._options, min(count, self.vocab_size))
        ranked = self.programs.run(f"best {count} for beams", function, *self._settings(beams), capture=self._captures)
        rows = ranked.cpu().tolist()
        return {slot: [Option(int(token), score, logprob) for token, score, logprob in rows[slot]] for slot in beams}

    def read(self, with_details: bool) -> list[list[TokenResult]]:
        """The tokens of each turn, by slot. The host waits for the device here."""
        tokens = self.history.cpu().tolist()
        if not with_details:
            return [[TokenResult(token) for token in turn] for turn in tokens]
        turns = zip(tokens, self.details.cpu().tolist(), strict=True)
        return [list(map(token_result, turn, details)) for turn, details in turns]

    @property
    def _captures(self) -> bool:
        return self.device.should_capture(is_decode=True)

    def _settings(self, sequences: Mapping[int, Sequence]) -> tuple[Tensor, Tensor]:
        bans = {slot: sequence.banned_tokens() for slot, sequence in sequences.items() if sequence.bans_tokens}
        if self._has_bans or any(bans.values()):
            self.set_banned(bans)
        return sampling.pack_settings(sequences, self.slots, self.vocab_size)

    def _flags(self, tokens: Mapping[int, Collection[int]], rows: int) -> Tensor:
        flags = torch.zeros(rows, self.vocab_size, dtype=torch.bool)
        for row, chosen in tokens.items():
            flags[row, [token for token in chosen if 0 <= token < self.vocab_size]] = True
        return flags

    # What follows runs on the device, perhaps only once as Python: it may read tensors, but no host state.

    def take_likeliest(self, logits: Tensor, turn: Tensor, picking: Tensor | None = None) -> Tensor:
        """`logits` has a row per slot. Slots that are not `picking` keep their token."""
        self.logits.copy_(logits)
        best = sampling.unless_faulty(logits.argmax(-1), logits)
        return self._keep(best if picking is None else torch.where(picking > 0, best, self.tokens), turn)

    def _sample(self, candidates: int, numbers: Tensor, integers: Tensor, turn: Tensor) -> Tensor:
        settings = sampling.Settings.unpack(numbers, integers)
        picked = self._pick(self.logits, settings, self.seen, self._is_eos, self._halves, candidates, self.banned)
        tokens = torch.where(settings.is_live[:, 0], picked, self.tokens)
        self.group.broadcast(tokens)  # every rank has the same logits, but their sums may round differently
        self.seen.copy_(self.seen | ((self._token_ids == tokens[:, None]) & settings.is_live))
        self.details.index_copy_(0, turn, self.describe(self.logits, tokens.clamp(min=0))[None])
        return self._keep(tokens, turn)

    def _options(self, count: int, numbers: Tensor, integers: Tensor) -> Tensor:
        settings = sampling.Settings.unpack(numbers, integers)
        ranked = self._rank(self.logits, settings, self.seen, self._is_eos, count, self.banned)
        self.group.broadcast(ranked)
        return ranked

    def _override(self, tokens: Tensor) -> Tensor:
        return self.tokens.copy_(torch.where(tokens < 0, self.tokens, tokens))

    def _keep(self, tokens: Tensor, turn: Tensor) -> Tensor:
        self.tokens.copy_(tokens.clamp(min=0))  # a row with a fault runs on until the host reads it
        self.history.index_copy_(0, turn, tokens[None])
        return tokens


def token_result(token: int, details: list[float]) -> TokenResult:
    """The host's side of `sampling.describe`."""
    logprob, is_greedy, *best = details
    ids, logprobs = best[: len(best) // 2], best[len(best) // 2 :]
    return TokenResult(token, logprob, tuple(zip(map(int, ids), logprobs, strict=True)), bool(is_greedy))
