"""What a draft model or a checkpoint's own head adds to a run: its memory, its programs and its cost."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence

import torch

from optimum_gen.devices.base import Device
from optimum_gen.engine.shapes import Shapes
from optimum_gen.engine.speculative.pacing import Cost
from optimum_gen.engine.speculative.shapes import AssistantShapes, HeadShapes
from optimum_gen.loading.assistant import Assistant
from optimum_gen.loading.source import Source
from optimum_gen.options import Options
from optimum_gen.planning.footprint import Footprint, Layout
from optimum_gen.planning.graphs import Program

logger = logging.getLogger(__name__)

TOO_LARGE = 0.6  # of the bytes that the model reads in a step


@dataclasses.dataclass(frozen=True, kw_only=True)
class Drafting(Footprint):
    """The model's footprint, whose sums include the proposer's."""

    draft: Footprint
    draft_shapes: AssistantShapes | HeadShapes
    per_kept_state: int  # a head keeps the model's state at each position that a step checks

    def cache(self, shapes: Shapes, capacity: int) -> int:
        return super().cache(shapes, capacity) + self.draft_cache(shapes, capacity)

    def draft_cache(self, shapes: Shapes, capacity: int) -> int:
        return self.draft.cache(*self._own(shapes, capacity))

    def gathered(self, shapes: Shapes, capacity: int) -> int:
        return max(super().gathered(shapes, capacity), self.draft.gathered(*self._own(shapes, capacity)))

    def logits(self, shapes: Shapes) -> int:
        own = dataclasses.replace(self.draft_shapes.own_shapes(shapes), draft_tokens=0)
        states = (shapes.max_rows * (shapes.draft_tokens + 1) + 2) * self.per_kept_state
        return super().logits(shapes) + self.draft.logits(own) + states

    def graphs(self, programs: Iterable[Program]) -> int:
        rides = isinstance(self.draft_shapes, HeadShapes)  # within each of the model's steps
        own = [each for each in programs if not each.is_for_drafts]
        return super().graphs(own) + self.draft.graphs(each for each in programs if each.is_for_drafts or rides)

    def small_tensors(self, shapes: Shapes, programs: Iterable[Program]) -> int:
        return super().small_tensors(shapes, programs) + self.draft.small_tensors(
            self.draft_shapes.own_shapes(shapes), ()
        )

    def _own(self, shapes: Shapes, capacity: int) -> tuple[Shapes, int]:
        own = self.draft_shapes.own_shapes(shapes)
        return own, self.draft_shapes.capacity(own, capacity)


def with_drafts(
    footprints: Sequence[Footprint], assistant: Assistant | None, options: Options, device: Device | type[Device]
) -> list[Footprint]:
    """The model's footprints on some ranks, with what the proposer holds there."""
    if assistant is None:
        return list(footprints)
    layout, joined = _layout(assistant, options, device), list[Footprint]()
    shapes = HeadShapes() if assistant.is_head else AssistantShapes(options, assistant.architecture, device)
    for own in footprints:
        draft = dataclasses.replace(layout.footprint(own.shard.rank, own.shard.ranks), vocab_size=own.vocab_size)
        weights = {name: getattr(own, name) + draft.weights for name in ("weights", "weights_while_loading")}
        state = assistant.config.hidden_size * _dtype(options, device).itemsize if assistant.is_head else 0
        joined.append(Drafting(**vars(own) | weights, draft=draft, draft_shapes=shapes, per_kept_state=state))
    return joined


def shapes_of(footprint: Footprint) -> AssistantShapes | HeadShapes | None:
    return footprint.draft_shapes if isinstance(footprint, Drafting) else None


def cost_of(assistant: Assistant, source: Source, device: Device, ranks: int) -> Cost:
    """As a share of the cost of the model in `source`. It is rank 0's, so that all ranks get the same."""
    assert source.family is not None
    model = Layout(source.config, source.family, source.architecture, device.options, None).footprint(0, ranks)
    own = _layout(assistant, device.options, device).footprint(0, ranks)
    borrowed = model.head_products if assistant.is_head else 0  # the output head
    read = (own.weights_read + borrowed * device.weight_dtype.itemsize) / model.weights_read
    model_products = model.layer_products + model.head_products
    products = (own.layer_products + own.head_products + borrowed) / model_products
    depth = len(own.cache_per_position) / len(model.cache_per_position)
    cost = Cost(read, products, depth, bits=min(8 * model.weights_read / model_products, 16))
    if mixture := source.architecture.mixture:
        per_expert = len(mixture.expert_layers) * mixture.expert_size * mixture.width
        routed = len(mixture.layers) * mixture.top_k * per_expert / ranks
        cost = cost._replace(routed=min(routed / model_products, 1.0), chosen=mixture.top_k / mixture.experts)
    if read <= TOO_LARGE:
        return cost
    # By its true cost it would never draft, which cannot be what was meant.
    logger.warning("Drafting will slow this run down: a draft step reads %.0f%% of the model's bytes.", 100 * read)
    return cost._replace(weights=0.5, arithmetic=0.5, layers=0.5)


def _layout(assistant: Assistant, options: Options, device: Device | type[Device]) -> Layout:
    dtype = device.cache_dtype if isinstance(device, Device) else None
    return Layout(assistant.config, assistant.family, assistant.architecture, assistant.own(options), None, dtype)


def _dtype(options: Options, device: Device | type[Device]) -> torch.dtype:
    return device.dtype if isinstance(device, Device) else getattr(torch, options.precision)
