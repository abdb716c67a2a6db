"""One batch of equal prompts, or a server, on some cards: its memory, its graphs and its speed ceiling."""

import bisect
import dataclasses
from collections.abc import Collection

from optimum_gen.config import RunConfig
from optimum_gen.devices.base import Device
from optimum_gen.devices.hpu import FUSED_ACTIVATIONS
from optimum_gen.engine.shapes import shapes_for
from optimum_gen.engine.warm_up import Workload
from optimum_gen.errors import InputError
from optimum_gen.fp8.config import QuantConfig
from optimum_gen.loading.adapters import Adapter
from optimum_gen.loading.assistant import Assistant
from optimum_gen.loading.vision import Vision
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, Family
from optimum_gen.params import SamplingParams
from optimum_gen.planning.cards import Card
from optimum_gen.planning.ceilings import Roofline, StepTime
from optimum_gen.planning.drafts import shapes_of, with_drafts
from optimum_gen.planning.footprint import Footprint, Layout
from optimum_gen.planning.graphs import list_programs
from optimum_gen.planning.step_bytes import StepBytes, step_bytes
from optimum_gen.planning.vision import with_vision
from optimum_gen.request import Request
from optimum_gen.text.vocabulary import Vocabulary


class Plan:
    """The plan for `batch_size` prompts of `prompt_tokens` each, continued as `params` says.

    A `server` warms up for any prompts within its length, and with `scoring` for scoring them too.
    """

    def __init__(
        self,
        config: Config,
        family: Family,
        architecture: Architecture,
        run_config: RunConfig,
        params: SamplingParams,
        *,
        fp8: QuantConfig | None,
        card: Card,
        ranks: int,
        prompt_tokens: int,
        server: bool = False,
        scoring: bool = False,
        adapters: Collection[Adapter] = (),
        assistant: Assistant | None = None,
        vision: Vision | None = None,
    ) -> None:
        assert params.max_new_tokens is not None
        self.is_server, self._architecture = server, architecture
        self.card, self.prompt_tokens, self.new_tokens = card, prompt_tokens, params.max_new_tokens
        self.fp8, self.pool = fp8, run_config.pool
        self.options = options = run_config.options
        self._measures = run_config.fp8_mode == "measure"

        self.layout = Layout(config, family, architecture, options, self.fp8, adapters=adapters)
        footprints = [self.layout.footprint(rank, ranks) for rank in range(ranks)]
        self.footprints = with_drafts(with_vision(footprints, vision, options), assistant, options, Device)

        if server and options.max_length:
            images = vision.any_images(options.max_length) if vision else None
            self.workload = Workload.anything(
                options.max_length, options.batch_size, config.vocab_size, scoring, images
            )
        else:
            self.workload = _workload(prompt_tokens, params, options.batch_size, config.vocab_size)
        # A pool that cannot hold the text is shown at the size of one.
        text = options.max_length or prompt_tokens + self.new_tokens
        shapes = shapes_for(options, architecture, Device, max(self.pool.tokens, text) if self.pool else None)
        drafts, beams = 0 if self._measures else shapes.draft_tokens, self.workload.beams
        self.shapes = dataclasses.replace(shapes, max_rows=options.batch_size * beams, beams=beams, draft_tokens=drafts)
        self.capacity = self.shapes.capacity(prompt_tokens + self.new_tokens)
        run = (self.workload, self.shapes, options, ranks, shapes_of(self.footprints[0]))
        self.programs = [] if self._measures else list_programs(*run)
        flops = card.fp8_flops if self.layout.uses_fp8 else card.bf16_flops
        self._rooflines = [Roofline(architecture, each, card.bandwidth, flops) for each in self.footprints]

    def headroom(self, footprint: Footprint) -> int:
        """What is left for activations."""
        return self.card.memory - footprint.total(self.shapes, self.capacity, self.programs)

    @property
    def weights_load(self) -> bool:
        return all(footprint.weights_while_loading <= self.card.memory for footprint in self.footprints)

    def largest_batch(self) -> int:
        """Without pages, and with this plan's graphs, of which the decode steps grow with the batch."""

        def is_too_large(batch: int) -> bool:
            max_rows = batch * self.workload.beams
            programs = [program.resized(self.shapes.max_rows, max_rows) for program in self.programs]
            shapes = dataclasses.replace(self.shapes, max_rows=max_rows)
            return any(each.total(shapes, self.capacity, programs) > self.card.memory for each in self.footprints)

        return bisect.bisect_left(range(1, self.card.memory), True, key=is_too_large) if self.weights_load else 0

    def texts_within(self, tokens: int) -> int:
        """How many of this plan's texts a pool of this size holds, if they share nothing."""
        return self.shapes.pages_for(tokens) // self.shapes.pages_for(self.prompt_tokens + self.new_tokens)

    def graphs(self) -> list[str]:
        """What warm-up captures or compiles on each rank, in its order."""
        return [program.name for program in self.programs if program.is_captured or self.options.torch_compile]

    def prefill(self) -> StepTime:
        """Of the whole batch's prompts, on the slowest rank."""
        return max((each.prefill(self.options.batch_size, self.prompt_tokens) for each in self._rooflines), key=max)

    def decode(self) -> StepTime:
        """Of the mean step, on the slowest rank."""
        shortest, longest = self.prompt_tokens + 1, self.prompt_tokens + max(self.new_tokens - 1, 1)
        return max((each.decode(self.shapes.max_rows, shortest, longest) for each in self._rooflines), key=max)

    def step_bytes(self) -> StepBytes:
        """Of the decode step halfway through the new tokens, on the rank that moves the most."""
        length = self.prompt_tokens + (self.new_tokens + 1) // 2
        whole, step = self.layout.footprint(0, 1), (self.shapes, self.capacity, length)
        return max(step_bytes(self._architecture, whole, own, *step) for own in self.footprints)

    @property
    def reads_as_stored(self) -> bool:
        """Whether products read weights and cache as they are held, and only the chosen experts."""
        mixture = self._architecture.mixture
        is_fused = mixture is None or (mixture.clamp is None and mixture.activation in FUSED_ACTIVATIONS)
        return is_fused and not self.layout.widens and not self.layout.uses_fp8 and self.options.wants_graphs

    def tokens_per_second(self) -> float:
        """The ceiling on the throughput that run_generation.py reports: new tokens over the whole time."""
        seconds = self.prefill().seconds + (self.new_tokens - 1) * self.decode().seconds
        return self.options.batch_size * self.new_tokens / seconds


def check_length(length: int, max_length: int | None, context: int) -> None:
    """Refuse a sequence of `length` tokens that the run could not hold."""
    if max_length is not None and max_length > context:
        raise InputError(f"max_length is {max_length}, but the model's context holds {context} tokens.")
    if length > (max_length or context):
        limit = f"max_length is {max_length}" if max_length else f"the model's context holds {context}"
        raise InputError(f"Prompt and new tokens come to {length}, but {limit}. Lower --max_input_tokens.")


def _workload(prompt_tokens: int, params: SamplingParams, batch_size: int, vocab_size: int) -> Workload:
    vocabulary = Vocabulary(tokenizer=None, eos_ids=frozenset({0}))  # only that there is an EOS matters
    copies = 1 if params.beams > 1 else params.num_return_sequences
    return Workload.of([Request.to_generate([0] * prompt_tokens, params)] * batch_size * copies, vocabulary, vocab_size)
