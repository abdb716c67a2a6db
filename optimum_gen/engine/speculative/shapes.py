"""The shapes of a proposer's own steps, which follow from the model's. A plan asks too."""

import dataclasses
from collections import Counter
from typing import TYPE_CHECKING

from optimum_gen.engine.shapes import CardPageShapes, Shape, Shapes, shapes_for
from optimum_gen.engine.warm_up import Workload
from optimum_gen.options import Options

if TYPE_CHECKING:
    from optimum_gen.devices.base import Device
    from optimum_gen.model.family import Architecture


@dataclasses.dataclass(frozen=True)
class AssistantShapes:
    """A draft model always has pages, since it may take up a text anywhere, and for only some of the rows."""

    options: Options
    architecture: "Architecture"
    device: "Device | type[Device]"

    def own_shapes(self, model: Shapes) -> Shapes:
        """Its pool holds as many tokens as the model's. Its widest decode step reads two: see `DraftModel`."""
        size = self.options.page_size or self.device.default_page_size
        own = shapes_for(dataclasses.replace(self.options, page_size=size), self.architecture, self.device)
        assert isinstance(own, CardPageShapes)
        return dataclasses.replace(
            own,
            max_rows=model.max_rows,
            draft_tokens=1,
            window=None,
            shares_prefixes=own.shares_prefixes and model.shares_prefixes,
            most_pages=model.most_pages if isinstance(model, CardPageShapes) else None,
        )

    def capacity(self, own: Shapes, model_capacity: int) -> int:
        return own.pages_for(min(model_capacity, self.architecture.context_length)) * own.page_size

    def steps(self, own: Shapes, workload: Workload, model_shapes: list[Shape]) -> list[Shape]:
        """Those that go with the model's."""
        longest, count, steps = max(map(sum, workload.lengths)), len(workload.lengths) * workload.copies, []
        for capacity in sorted({self.capacity(own, shape.capacity) for shape in model_shapes}):
            steps += own.job_shapes(Counter({(min(longest, capacity), 0): count}), capacity)
        return steps


class HeadShapes:
    """A checkpoint's own head lives in the model's pages, and takes the model's plain decode steps."""

    def own_shapes(self, model: Shapes) -> Shapes:
        return model

    def capacity(self, own: Shapes, model_capacity: int) -> int:
        return model_capacity

    def steps(self, own: Shapes, workload: Workload, model_shapes: list[Shape]) -> list[Shape]:
        return [shape for shape in model_shapes if shape.kind == "decode"]
