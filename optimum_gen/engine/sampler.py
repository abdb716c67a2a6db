"""The sampler's state on the device: the last logits, what each sequence has seen, and the tokens not yet read."""

from collections.abc import Collection, Mapping
from functools import partial

import torch
from torch import Tensor

from optimum_gen.devices.download import Download
from optimum_gen.engine.batch import Batch, Results, TokenResult
from optimum_gen.engine.penalties import Penalties
from optimum_gen.engine.programs import Programs, weakly
from optimum_gen.engine.sequence import Sequence
from optimum_gen.engine.shapes.program_list import ranker_name, sampler_name
from optimum_gen.parallel.group import Group
from optimum_gen.params import MAX_TOP_LOGPROBS
from optimum_gen.sampling import faults, functions, noise
from optimum_gen.sampling.candidates import beam_candidates, candidates_needed
from optimum_gen.sampling.masks import WORD_BITS, mask_bytes, set_bits

FAULT_CODES = {"not_finite": faults.NOT_FINITE, "all_banned": faults.ALL_BANNED}


class Sampler:
    """Chooses each row's next token.

    Each model step ends in `take_likeliest`. `pick` chooses again, for batches that want more than an argmax.

    Tokens feed the next step on the device. Each sampler row has a ring of cells in `history`, where they wait to be
    read. `logits` and `banned` follow the rows of the step, and exist once for each count of rows in `rungs`.
    """

    def __init__(
        self, programs: Programs, group: Group, rungs: list[int], vocab_size: int, eos_ids: Collection[int]
    ) -> None:
        self.programs, self.group, self.vocab_size = programs, group, vocab_size
        max_rows = self.max_rows = rungs[-1]
        device = self.device = programs.device
        where, self._turns, self._eos_ids = device.torch_device, device.read_interval, eos_ids
        self.spare_cell = max_rows * self._turns  # idle rows write here
        self.zero_cell = self.spare_cell + 1
        self.logits = {rows: torch.zeros(rows, vocab_size, device=where) for rows in rungs}
        self.banned = {rows: torch.zeros(rows, vocab_size, dtype=torch.bool, device=where) for rows in rungs}
        self.seen = torch.zeros(max_rows + 1, vocab_size, dtype=torch.bool, device=where)  # the last is for idle rows
        self.history = torch.zeros(self.zero_cell + 1, dtype=torch.long, device=where)
        self.details = torch.zeros(self.zero_cell, functions.description_width(vocab_size), device=where)
        self._penalties = Penalties(programs, self.logits, self.seen, self.history)
        self.counts, self.biases = self._penalties.counts, self._penalties.biases
        # What `banned` holds, or None for a mask.
        self._bans: dict[int, Mapping[int, Collection[int]] | None] = {rows: {} for rows in rungs}
        self._download: list[Download] = []  # of `history`, and perhaps of `details`
        self._bit_values = (1 << torch.arange(WORD_BITS)).int().to(where)
        self._token_ids = torch.arange(vocab_size, device=where)
        self._is_eos = self._flags({0: eos_ids}, rows=1)[0].to(where)
        self._halves = noise.token_halves(vocab_size).to(where)
        self._pick, self._rank = device.compile(functions.pick), device.compile(functions.rank)
        own = device.kernels.sampling
        self.describe = partial(own.describe, most=MAX_TOP_LOGPROBS) if own else device.compile(functions.describe)
        self._likeliest = partial(own.likeliest_allowed, **FAULT_CODES) if own else functions.likeliest_allowed

    def cell(self, sequence: Sequence, offset: int = 0) -> int:
        """Where in `history` its next token goes or, with an offset of -1, its last one is."""
        return sequence.sampler_rows[0] * self._turns + (sequence.num_sampled + offset) % self._turns

    def cells(self, picks: Mapping[int, Sequence], rows: int) -> list[int]:
        """Where each row's next token goes."""
        return [self.cell(picks[row]) if row in picks else self.spare_cell for row in range(rows)]

    def pick(self, picks: Mapping[int, Sequence], rows: int) -> Results:
        """Apply each row's own settings to the last logits. Returns the beams' options, for which the host waits."""
        beams = {row: sequence for row, sequence in picks.items() if sequence.is_beam}
        plain = {row: sequence for row, sequence in picks.items() if not sequence.is_beam}
        for sequence in picks.values():
            if sequence.params.repetition_penalty != 1.0 and (sequence.is_beam or sequence.is_fresh):
                self._set_seen(sequence.sampler_rows[0], sequence.prompt + sequence.token_ids)
        if penalized := {row: sequence for row, sequence in plain.items() if sequence.has_penalties}:
            with self._penalties.applied(penalized, self.cells(plain, rows)):
                self._pick_again(plain, rows)
        else:
            self._pick_again(plain, rows)
        if any(sequence.wants_details for sequence in plain.values()):
            self._note_details(plain, rows)
        most_beams = max((beam.params.beams for beam in beams.values()), default=0)
        return self._options(beams, rows, beam_candidates(most_beams, self._eos_ids)) if beams else {}

    def collect(self, batch: Batch) -> Results:
        """The tokens that the host reads now that `batch` has been sent."""
        earlier = self._download
        if batch.downloads:
            self._download = self._start_download(any(sequence.wants_details for sequence in batch.downloads))
        if batch.reads_download:
            return self._results(batch.reads, *(download.wait() for download in earlier))
        return self.read(batch.reads) if batch.reads else {}

    def read(self, counts: Mapping[Sequence, int]) -> Results:
        """So many more tokens of each sequence. The host waits here until the device is idle."""
        wants_details = any(sequence.wants_details for sequence in counts)
        return self._results(counts, self.history.cpu(), self.details.cpu() if wants_details else None)

    def warm_up(self, rungs: Collection[int], samplers: Collection[int], beam_counts: Collection[int]) -> None:
        self._set_seen(self.max_rows, [])
        self._penalties.reset(self.max_rows, [], {})
        self._start_download(with_details=False)
        for rows in sorted(rungs):
            with self._penalties.applied({}, self.cells({}, rows)):
                self._take_allowed({}, rows)
            self._set_banned({}, rows)
            self._note_details({}, rows)
            for candidates in sorted(samplers):
                self._sample({}, rows, candidates)
            for count in sorted(beam_counts):
                self._options({}, rows, count)

    def _start_download(self, with_details: bool) -> list[Download]:
        """The next step may run meanwhile, since it writes other cells."""
        tokens = Download(self.history.int())
        return [tokens, Download(self.details)] if with_details else [tokens]

    def _results(self, counts: Mapping[Sequence, int], history: Tensor, details: Tensor | None = None) -> Results:
        """From copies on the host."""
        tokens = history.tolist()
        results: Results = {}
        for sequence, count in counts.items():
            cells = [self.cell(sequence, index - sequence.num_pending) for index in range(count)]
            if sequence.wants_details:
                assert details is not None
                results[sequence] = [token_result(tokens[cell], details[cell].tolist()) for cell in cells]
            else:
                results[sequence] = [TokenResult(tokens[cell]) for cell in cells]
        return results

    def _pick_again(self, picks: Mapping[int, Sequence], rows: int) -> None:
        if candidates := candidates_needed((each.params for each in picks.values()), self.vocab_size):
            self._sample(picks, rows, candidates)
        elif any(each.is_constrained or each.has_penalties for each in picks.values()):
            self._take_allowed(picks, rows)

    def _take_allowed(self, picks: Mapping[int, Sequence], rows: int) -> None:
        self._ban(picks, rows, as_mask=not picks)  # warm-up has no picks
        self.programs.run(f"likeliest for {rows}", weakly(self._choose_allowed), torch.tensor(self.cells(picks, rows)))

    def _ban(self, picks: Mapping[int, Sequence], rows: int, as_mask: bool = False) -> None:
        """The model's step has been sent by now, so the masks are computed while the device works."""
        bans = {row: banned for row, each in picks.items() if each.bans_tokens and (banned := each.banned_tokens())}
        if as_mask or any(each.is_constrained for each in picks.values()):
            size = mask_bytes(self.vocab_size)
            masks = bytearray(b"\xff") * (rows * size)
            for row, sequence in picks.items():
                sequence.fill_mask(mask := memoryview(masks)[row * size : (row + 1) * size])
                set_bits(mask, bans.get(row, ()), allowed=False)
            words = torch.frombuffer(masks, dtype=torch.int32).view(rows, -1, 1)
            self.programs.run(f"masks for {rows}", weakly(self._unpack), words)
            self._bans[rows] = None
        elif bans != self._bans[rows]:
            self._set_banned(bans, rows)

    def _set_seen(self, sampler_row: int, tokens: Collection[int]) -> None:
        inputs = torch.tensor([sampler_row]), self._flags({0: tokens}, rows=1)
        self.programs.run("penalty reset", weakly(self._reset_seen), *inputs)

    def _set_banned(self, tokens: Mapping[int, Collection[int]], rows: int) -> None:
        self.programs.run(f"bans for {rows}", self.banned[rows].copy_, self._flags(tokens, rows))
        self._bans[rows] = tokens

    def _note_details(self, picks: Mapping[int, Sequence], rows: int) -> None:
        self.programs.run(f"details for {rows}", weakly(self._describe), torch.tensor(self.cells(picks, rows)))

    def _sample(self, picks: Mapping[int, Sequence], rows: int, candidates: int) -> None:
        function, capture = weakly(self._choose, candidates), self.device.should_capture(is_decode=True)
        self.programs.run(sampler_name(rows, candidates), function, *self._settings(picks, rows), capture=capture)

    def _options(self, beams: Mapping[int, Sequence], rows: int, count: int) -> Results:
        # Where each program must be built ahead, one serves every request. Warm-up has no beams.
        if beams and not self.device.builds_per_shape and not any(map(_alters_scores, beams.values())):
            ranked = functions.rank_unrestricted(self.logits[rows], min(count, self.vocab_size))
            self.group.broadcast(ranked)
        else:
            function = weakly(self._best, min(count, self.vocab_size))
            capture = self.device.should_capture(is_decode=True)
            inputs = self._settings(beams, rows)
            ranked = self.programs.run(ranker_name(rows, count), function, *inputs, capture=capture)
        options = ranked.cpu().tolist()
        return {
            beam: [TokenResult(int(token), logprob, score=score) for token, score, logprob in options[row]]
            for row, beam in beams.items()
        }

    def _settings(self, picks: Mapping[int, Sequence], rows: int) -> tuple[Tensor, Tensor, Tensor]:
        self._ban(picks, rows)
        cells = self.cells(picks, rows)
        places = torch.tensor([cells, [cell // self._turns for cell in cells]])
        settings = {
            row: functions.RowSettings(each.params, each.num_sampled, each.has_penalties) for row, each in picks.items()
        }
        return (*functions.pack_settings(settings, rows, self.vocab_size), places)

    def _flags(self, tokens: Mapping[int, Collection[int]], rows: int) -> Tensor:
        flags = torch.zeros(rows, self.vocab_size, dtype=torch.bool)
        for row, chosen in tokens.items():
            flags[row, [token for token in chosen if 0 <= token < self.vocab_size]] = True
        return flags

    # What follows runs on the device, perhaps only once as Python: it may read tensors, but no host state.

    def take_likeliest(self, logits: Tensor, cells: Tensor) -> Tensor:
        self.logits[len(cells)].copy_(logits)
        return self._keep(functions.unless_faulty(logits.argmax(-1), logits), cells)

    def _choose(self, candidates: int, numbers: Tensor, integers: Tensor, places: Tensor) -> Tensor:
        cells, sampler_rows = places
        seen = self.seen.index_select(0, sampler_rows)
        logits, banned = self.logits[len(cells)], self.banned[len(cells)]
        if (own := self.device.kernels.sampling) is not None:
            tokens = own.pick(logits, numbers, integers, seen, banned, self._is_eos, self._halves, **FAULT_CODES)
        else:
            settings = functions.Settings.unpack(numbers, integers)
            tokens = self._pick(logits, settings, seen, self._is_eos, self._halves, candidates, banned)
        self.group.broadcast(tokens)  # every rank has the same logits, but their sums may round differently
        self.seen.index_copy_(0, sampler_rows, seen | (self._token_ids == tokens[:, None]))
        return self._keep(tokens, cells)

    def _unpack(self, words: Tensor) -> Tensor:
        bits = (words & self._bit_values).flatten(1)[:, : self.vocab_size]
        return self.banned[len(words)].copy_(bits == 0)

    def _choose_allowed(self, cells: Tensor) -> Tensor:
        tokens = self._likeliest(self.logits[len(cells)], self.banned[len(cells)])
        self.group.broadcast(tokens)  # only rank 0 need have the masks
        return self._keep(tokens, cells)

    def _best(self, count: int, numbers: Tensor, integers: Tensor, places: Tensor) -> Tensor:
        settings, seen = functions.Settings.unpack(numbers, integers), self.seen.index_select(0, places[1])
        ranked = self._rank(self.logits[len(seen)], settings, seen, self._is_eos, count, self.banned[len(seen)])
        self.group.broadcast(ranked)
        return ranked

    def _describe(self, cells: Tensor) -> Tensor:
        tokens = self.history.index_select(0, cells).clamp(min=0)
        return self.details.index_copy_(0, cells, self.describe(self.logits[len(cells)], tokens))

    def _reset_seen(self, sampler_row: Tensor, flags: Tensor) -> Tensor:
        return self.seen.index_copy_(0, sampler_row, flags)

    def _keep(self, tokens: Tensor, cells: Tensor) -> Tensor:
        self.history.index_copy_(0, cells, tokens)
        return tokens


def _alters_scores(beam: Sequence) -> bool:
    params = beam.params
    bans_eos = beam.num_sampled < (params.min_new_tokens or 0)
    return bans_eos or beam.bans_tokens or beam.is_constrained or (params.repetition_penalty or 1.0) != 1.0


def token_result(token: int, details: list[float]) -> TokenResult:
    """The host's side of `functions.describe`."""
    logprob, is_greedy, *best = details
    ids, logprobs = best[: len(best) // 2], best[len(best) // 2 :]
    return TokenResult(token, logprob, tuple(zip(map(int, ids), logprobs, strict=True)), bool(is_greedy))
