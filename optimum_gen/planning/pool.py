"""Whether a run keeps its cache in pages, and how many of them its memory allows."""

from __future__ import annotations

import bisect
import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from optimum_gen.devices.base import Device
from optimum_gen.engine.shapes import refuse_rewinding, shapes_for
from optimum_gen.engine.warm_up import Workload
from optimum_gen.errors import InputError
from optimum_gen.model.family import Architecture
from optimum_gen.options import Options
from optimum_gen.planning.drafts import shapes_of, with_drafts
from optimum_gen.planning.footprint import Footprint, Layout
from optimum_gen.planning.graphs import list_programs
from optimum_gen.planning.sizes import in_units

if TYPE_CHECKING:
    from optimum_gen.loading.startup import Startup

logger = logging.getLogger(__name__)


def with_page_size(options: Options, default: int, measures: bool) -> Options:
    """`page_size` ends as None for one page a text, which measuring needs so that no padding sets a scale."""
    asked = [name for name in ("page_size", "cache_tokens", "prefix_caching") if getattr(options, name)]
    if asked and options.bucket_internal:
        raise InputError(f"{asked[0]} asks for a pool of pages, and bucket_internal for a slot a text. Drop one.")
    is_paged = (asked or options.pages_by_default) and not (measures or options.bucket_internal)
    return dataclasses.replace(options, page_size=(options.page_size or default) if is_paged else None)


def settle_pool(startup: Startup) -> int | None:
    """Settles the page size, and refuses a pool that cannot serve. Returns the most tokens that it may hold."""
    source, device, group, fp8 = startup.source, startup.device, startup.group, startup.fp8
    if source.family is None:  # the device keeps what was asked for, so that its engine can say what has no effect
        startup.options = dataclasses.replace(device.options, pages_by_default=False, page_size=None)
        if device.options.pages_by_default:  # a job or a server, which set these without being asked
            device.options = dataclasses.replace(
                device.options, pages_by_default=False, batch_size=1, reuse_cache=False
            )
        return None
    refuse_rewinding(startup.options, source.architecture)
    options = with_page_size(startup.options, device.default_page_size, fp8 is not None and fp8.measures)
    startup.options = device.options = options
    if options.page_size is None:
        return None
    quantized = fp8.config if fp8 is not None and device.name == "hpu" else None
    model = (source.config, source.family, source.architecture)
    layout = Layout(*model, options, quantized, device.cache_dtype, source.adapters.values())
    footprints = [layout.footprint(rank, group.size) for rank in range(group.size)]
    footprints = with_drafts(footprints, startup.assistant, options, device)
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE") or group.size) if device.name == "cpu" else 1
    memory = group.share(device.memory().total // sharers)  # the ranks must agree on every page
    pool = Pool(options, source.architecture, device, footprints, memory)
    if refusal := pool.refusal():
        raise InputError(refusal)
    if pool.tokens > pool.most_tokens:
        logger.warning(
            "A pool of %d tokens leaves little of the %s's %s for activations. Without cache_tokens it would hold %d.",
            *(pool.tokens, device.name, in_units(memory), pool.most_tokens),
        )
    if pool.tokens < startup.processor.max_length:
        cause = "cache_tokens" if options.cache_tokens else "what memory leaves"
        startup.processor.limit_length(pool.tokens, f"the cache's pool holds {pool.tokens} tokens ({cause})")
    return pool.tokens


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
        self._memory, size, context = memory, options.page_size, architecture.context_length
        self._longest = options.max_length or min(options.max_length_cap or context, context)
        too_many = memory // (size * max(sum(footprints[0].cache_per_position), 1)) + 1
        self.most_tokens = size * bisect.bisect_right(
            range(size, too_many * size, size), memory - self._activations(), key=self._needs
        )
        self.tokens = -(-options.cache_tokens // size) * size if options.cache_tokens else self.most_tokens

    def refusal(self) -> str | None:
        options, memory = self._options, in_units(self._memory)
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
        if not self._device.builds_per_shape:
            return (self._memory - own.weights) // 2
        chunk = min(options.prefill_chunk or self._device.default_prefill_chunk, self._longest)
        scores = 8 * chunk * self._longest * own.scored_heads  # two float32 copies
        return min(max(self._memory // 10, scores), self._memory // 4)
