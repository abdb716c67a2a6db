"""How many pages of the KV cache a run's memory allows."""

import bisect
import dataclasses
from collections.abc import Sequence

from optimum_gen.config import PoolSize
from optimum_gen.devices.base import Device
from optimum_gen.engine.shapes import shapes_for
from optimum_gen.engine.warm_up import Workload
from optimum_gen.model.family import Architecture
from optimum_gen.options import Options
from optimum_gen.planning.drafts import shapes_of
from optimum_gen.planning.footprint import Footprint
from optimum_gen.planning.graphs import list_programs
from optimum_gen.planning.sizes import in_units


class Pool:
    """The pages that fit on the fullest rank, beside the weights and every graph that the run could build."""

    def __init__(
        self,
        options: Options,
        architecture: Architecture,
        device: Device | type[Device],
        footprints: Sequence[Footprint],
        memory: int,
    ) -> None:
        assert options.page_size is not None
        self._options, self._architecture, self._device, self._footprints = options, architecture, device, footprints
        memory = int(memory * options.memory_utilization)
        self._memory, size, context = memory, options.page_size, architecture.context_length
        self._longest = options.max_length or min(options.max_length_cap or context, context)
        in_main_pool = sum(footprints[0].cache_per_position) - footprints[0].windowed_per_position
        too_many = memory // (size * max(in_main_pool, 1)) + 1
        self.most_tokens = size * bisect.bisect_right(
            range(size, too_many * size, size), memory - self._activations(), key=self._needs
        )
        self.tokens = -(-options.cache_tokens // size) * size if options.cache_tokens else self.most_tokens

    def size(self) -> PoolSize:
        return PoolSize(
            tokens=self.tokens,
            most_tokens=self.most_tokens,
            memory=self._memory,
            activations=self._activations(),
            refusal=self._refusal(),
        )

    def _refusal(self) -> str | None:
        options, memory = self._options, in_units(self._memory)
        if options.memory_utilization < 1:
            memory += f" (at memory_utilization {options.memory_utilization})"
        text = options.max_length or options.page_size or 0
        if options.cache_tokens and self.tokens < text:
            return f"cache_tokens is {options.cache_tokens}, too few for one text of max_length {text}. Raise it."
        if (weights := max(each.weights for each in self._footprints)) > self._memory:
            return f"The weights need {in_units(weights)}, but the device has {memory}. Use more cards."
        if options.cache_tokens and (needs := self._needs(self.tokens)) > self._memory:
            return (
                f"The weights and a pool of {self.tokens} tokens need {in_units(needs)}, but the device has {memory}. "
                f"Lower cache_tokens: {self.most_tokens} would fit."
            )
        if self.tokens < text:
            return (
                f"Of the device's {memory}, the weights, graphs and activations leave a pool of {self.tokens} tokens, "
                f"too few for one text of {text}. Lower max_length or batch_size, or use more cards; "
                "`optimum-gen plan` shows what fits."
            )
        return None

    def _needs(self, tokens: int) -> int:
        """With a pool of this size, and the longest list that a step gathers from it."""
        length = min(self._longest, tokens)
        options = dataclasses.replace(self._options, cache_tokens=tokens, max_length=max(length, 2))
        shapes = shapes_for(options, self._architecture, self._device)
        footprints, capacity = self._footprints, shapes.capacity(length)
        workload = Workload([(length, 0)] * shapes.max_rows, samplers=(1, 2), scoring=True)
        programs = list_programs(workload, shapes, options, len(footprints), shapes_of(footprints[0]))
        return max(each.total(shapes, capacity, programs) + each.gathered(shapes, capacity) for each in footprints)

    def _activations(self) -> int:
        """A tenth of a card, or up to a quarter where a chunk's scores need it. A host keeps half of what is left."""
        own, options = self._footprints[0], self._options
        if not self._device.builds_per_shape and self._device.name == "cpu":  # the class of a plan has no name
            return (self._memory - own.weights) // 2
        chunk = min(options.prefill_chunk or self._device.default_prefill_chunk, self._longest)
        scores = 8 * chunk * self._longest * own.scored_heads  # two float32 copies
        return min(max(self._memory // 10, scores), self._memory // 4)
