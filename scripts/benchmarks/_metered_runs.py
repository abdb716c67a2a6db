"""Runs the product on the weightless stand-in, through `Generator` and `Session`, and reads the meter."""

import contextlib
import random
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import habana_frameworks.torch.core as htcore
from gaudi_standin import meter, stats, weightless
from tokenizers import Tokenizer, models
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from benchmarks._empty_checkpoint import stored_tensors, write_checkpoint
from benchmarks._least_cost import LeastCost
from benchmarks._real_sizes import Layers, Model
from optimum_gen import Generator, SamplingParams
from optimum_gen.devices.hpu import clearances
from optimum_gen.parallel.group import Group
from optimum_gen.request import Output

STEADY_STEPS = 8  # that are counted, where no request comes or goes
# Where they do. A prompt takes about five turns between decode steps, so shorter answers would leave rows idle.
ANSWER_LENGTHS = range(250, 551)
CHURN_STEPS = 200  # that are counted, after as many that only fragment the pool
ROOM = 640  # positions beyond the context, for answers
PROMPT_SPREAD = 256


@dataclass(frozen=True)
class Traffic:
    """`rows` requests at a time, of about `context` tokens. With `churns`, each that ends is replaced."""

    model: Model
    rows: int = 64
    context: int = 2048
    shared: int = 0  # tokens with which every prompt starts
    churns: bool = False
    sampling: dict[str, Any] = field(default_factory=dict)
    cleared: str | None = None  # a gated operator, taken as if `optimum-gen check` had passed it


# Amounts by (counter, op), as the meter's ledgers have them. What belongs to no op has "" for one.
Amounts = defaultdict[tuple[str, str], float]
Run = Callable[[Generator, LeastCost, Traffic], Amounts]


class FirstRank(Group):
    """Rank 0 of a group whose other ranks do not exist. Its collectives are only counted."""

    def __init__(self, size: int) -> None:
        self.size = size

    def all_reduce(self, tensor: Tensor) -> None:
        self._count("all_reduce", tensor)

    def broadcast(self, tensor: Tensor) -> None:
        self._count("broadcast", tensor)

    def gather(self, value: Any) -> list[Any]:
        return [value] * self.size

    def _count(self, name: str, tensor: Tensor) -> None:
        if self.size > 1:
            htcore.mark_step()
            meter.charge_collective(name, tensor)


def whole_model(run: Run, traffic: Traffic) -> Amounts:
    """What `run` would count with all the layers, from runs with a few."""
    amounts: Amounts = defaultdict(float)
    for layers, factor in traffic.model.samples():
        with _loaded(traffic, layers) as (generator, least):
            for key, amount in run(generator, least, traffic).items():
                amounts[key] += factor * amount
    return amounts


@contextlib.contextmanager
def _loaded(traffic: Traffic, layers: Layers) -> Iterator[tuple[Generator, LeastCost]]:
    model, longest = traffic.model, traffic.context + ROOM
    tensors = stored_tensors(model, layers)
    weightless.routing.experts = model.experts
    options: dict[str, Any] = {
        "device": "hpu",
        "dtype": "bfloat16",
        "use_hpu_graphs": True,
        "prefix_caching": True,
        "batch_size": traffic.rows,
        "max_length": longest,
        "cache_tokens": traffic.rows * longest,
    }
    # Streaming needs a tokenizer, and every token that the device gives is 0.
    options["tokenizer"] = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    if model.ranks > 1:
        options["parallel_strategy"] = "ep" if model.experts else "tp"
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), model, layers, tensors)
        joining = mock.patch("optimum_gen.parallel.join.join", return_value=FirstRank(model.ranks))
        gate = clearances.on_trial(traffic.cleared) if traffic.cleared else contextlib.nullcontext()
        with joining, gate, weightless.SkipHostWeights():
            generator = Generator.from_pretrained(folder, **options)
        yield generator, LeastCost(model, layers, tensors)


class _Clients:
    """Sends the requests, and follows their lengths by streaming them."""

    def __init__(self, generator: Generator, traffic: Traffic) -> None:
        self.generator, self.traffic = generator, traffic
        self.lengths: dict[int, int] = {}  # of the unfinished requests, by id
        self.answered: set[int] = set()
        self._random = random.Random(0)
        self._prefix = self._tokens(traffic.shared)

    def submit(self, prompt_length: int, new_tokens: int) -> None:
        prompt = self._prefix + self._tokens(prompt_length - len(self._prefix))
        params = SamplingParams(max_new_tokens=new_tokens, ignore_eos=True, **self.traffic.sampling)
        request = self.generator.processor.single(prompt, params, streams=True)
        request_id = self.generator.session.new_id()
        self.lengths[request_id] = prompt_length
        self.generator.session.submit(request, self._receive, request_id)

    def fill_rows(self) -> None:
        context = self.traffic.context
        while len(self.lengths) < self.traffic.rows:
            if self.traffic.churns:
                spread = self._random.randint(-PROMPT_SPREAD, PROMPT_SPREAD)
                answer_length = self._random.choice(ANSWER_LENGTHS)
                prompt_length = context - answer_length // 2 + spread  # so it has the context halfway through
                self.submit(max(prompt_length, self.traffic.shared + 1), answer_length)
            else:  # each row decodes while later ones are prefilled, and must outlast that
                self.submit(context - 2 * STEADY_STEPS, ROOM)

    def step(self) -> list[int]:
        """Returns the lengths of the sequences that were decoding. Their newest tokens may reach a stream later."""
        lengths = [length for request_id, length in self.lengths.items() if request_id in self.answered]
        self.generator.session.step()
        return lengths

    def _receive(self, output: Output) -> None:
        if output.error is not None:
            raise output.error
        if output.token_ids:
            self.lengths[output.id] += len(output.token_ids)
            self.answered.add(output.id)
        if output.is_last:
            del self.lengths[output.id]

    def _tokens(self, count: int) -> list[int]:
        """Random, but for runs of 16: that is enough to keep prompts from sharing pages."""
        vocab_size = self.traffic.model.fields["vocab_size"]
        return [token for _ in range(0, count, 16) for token in [self._random.randrange(vocab_size)] * 16][:count]


def decode(generator: Generator, least: LeastCost, traffic: Traffic) -> Amounts:
    """The mean decode step. It includes the programs without products that run between steps, such as page moves."""
    clients, session = _Clients(generator, traffic), generator.session
    steps = CHURN_STEPS if traffic.churns else STEADY_STEPS
    clients.fill_rows()
    while len(clients.answered) < traffic.rows:
        clients.step()
    first = session.stats().decode_steps + (CHURN_STEPS if traffic.churns else 2)

    totals: Amounts = defaultdict(float)
    while (done := session.stats().decode_steps) < first + steps:
        clients.fill_rows()
        with stats.counting() as added, meter.itemizing() as programs:
            lengths = clients.step()
        if done < first:
            continue
        is_decode = session.stats().decode_steps > done
        for program in programs:
            if is_decode or not program.total_of("flops"):
                for key, amount in program.items():
                    totals[key] += amount
        if is_decode:
            now, page_size = session.stats(), generator.options.page_size or 0
            in_windows = now.window_pages_held or now.pages_held
            totals["rows", ""] += len(lengths)
            totals["ops", ""] += added["ops"]
            totals["cache_held", ""] += least.held_bytes(now.pages_held * page_size, in_windows * page_size)
            totals["least_weights", ""] += least.weight_bytes(len(lengths))
            totals["least_cache", ""] += least.cache_bytes(lengths, traffic.shared)
            totals["least_states", ""] += least.state_bytes(len(lengths))
            totals["least_logits", ""] += least.logit_bytes(len(lengths))
    return defaultdict(float, {key: amount / steps for key, amount in totals.items()})


def prompt_lengths(context: int) -> list[int]:
    """Above 128 and up to `context`: evenly spaced, each with the next one too, since padding is worst at an edge."""
    spacing = 32 * max(context // 2048, 1)
    return [length for edge in range(128, context, spacing) for length in (edge + 1, min(edge + spacing, context))]


def prefill(generator: Generator, least: LeastCost, traffic: Traffic) -> Amounts:
    """Lone prompts of each length. The FLOPs of one are under its length, and those of all under each op."""
    clients = _Clients(generator, traffic)
    totals: Amounts = defaultdict(float)
    for length in prompt_lengths(traffic.context):
        with meter.itemizing() as programs:
            clients.submit(length, 1)
            while clients.lengths:
                clients.step()
        for key, amount in sum(programs, Counter()).items():
            totals[key] += amount
        totals[f"flops_at_{length}", ""] = sum(program.total_of("flops") for program in programs)
        totals[f"least_at_{length}", ""] = least.prompt_flops(length)
    return totals
