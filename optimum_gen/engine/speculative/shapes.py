"""The shapes of a proposer's own steps, which follow from the model's. A plan asks too."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from optimum_gen.engine.shapes import PagedShapes, ProgramList, Shape, Shapes, shapes_for
from optimum_gen.engine.warm_up import Workload
from optimum_gen.options import Options

if TYPE_CHECKING:
    from optimum_gen.devices.base import Device
    from optimum_gen.model.family import Architecture


@dataclasses.dataclass(frozen=True)
class AssistantShapes:
    """A draft model's shapes. It always has pages, since it may take up any of the sequences at any point."""

    options: Options
    architecture: "Architecture"
    device: "Device | type[Device]"

    def own_shapes(self, model: Shapes) -> Shapes:
        """Its pool holds as many tokens as the model's. A decode step has up to two a row: see `DraftModel`."""
        size = self.options.page_size or self.device.default_page_size
        own = shapes_for(dataclasses.replace(self.options, page_size=size), self.architecture, self.device)
        assert isinstance(own, PagedShapes)
        return dataclasses.replace(
            own,
            max_rows=model.max_rows,
            draft_tokens=1,
            window=None,
            layer_window=None,
            shares_prefixes=own.shares_prefixes and model.shares_prefixes,
            most_pages=model.most_pages if isinstance(model, PagedShapes) else None,
        )

    def capacity(self, own: Shapes, model_capacity: int) -> int:
        return own.pages_for(min(model_capacity, self.architecture.context_length)) * own.page_size

    def programs(self, own: Shapes, workload: Workload, model_steps: Sequence[Shape]) -> ProgramList:
        """The programs that go with these steps of the model."""
        longest = max(map(sum, workload.lengths))
        count = len(workload.lengths) * workload.copies
        steps = []
        for capacity in sorted({self.capacity(own, shape.capacity) for shape in model_steps}):
            steps += own.job_shapes(Counter({(min(longest, capacity), 0): count}), capacity)
        return own.proposer_programs(workload, steps)


class HeadShapes:
    """The shapes of a checkpoint's own head. It lives in the model's pages, and takes its plain decode steps."""

    def own_shapes(self, model: Shapes) -> Shapes:
        return dataclasses.replace(model, layer_window=None)  # it is in the main pool

    def capacity(self, own: Shapes, model_capacity: int) -> int:
        return model_capacity

    def programs(self, own: Shapes, workload: Workload, model_steps: Sequence[Shape]) -> ProgramList:
        return own.proposer_programs(workload, [shape for shape in model_steps if shape.kind == "decode"])
