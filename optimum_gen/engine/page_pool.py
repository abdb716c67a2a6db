"""One pool of the KV cache on the device, and the small programs that clear, copy and move its pages."""

from collections.abc import Callable

from torch import Tensor

from optimum_gen.cache.pages import SCRATCH, PageTable
from optimum_gen.cache.placement import Placement
from optimum_gen.cache.pool import Cache
from optimum_gen.engine.batch import Batch, attended_pages
from optimum_gen.engine.programs import Programs, run_on_columns
from optimum_gen.engine.shapes import Shape, Shapes
from optimum_gen.engine.shapes.program_list import PAGE_COPY, PAGE_RESET, PAGE_SWAP, WINDOWED
from optimum_gen.layers.backends import Columns, Layout

SWAPS_AT_ONCE = 2  # pairs of pages, in one program. Padding costs as much as a real pair


class PagePool:
    """The main pool, or that of the windowed layers. Page tables name pages, and `placement` says where each lies."""

    def __init__(self, programs: Programs, shapes: Shapes, is_windowed: bool = False) -> None:
        self._programs, self._shapes, self.is_windowed = programs, shapes, is_windowed
        self.prefix = WINDOWED if is_windowed else ""  # of the names of its programs and its columns
        self.cache: Cache | None = None
        self.placement = Placement()
        self._is_on_host = programs.device.name == "cpu" and not programs.device.builds_per_shape

    def release(self) -> None:
        self.cache = None
        self.placement.reset()

    def own_shape(self, shape: Shape) -> Shape:
        """The step as this pool's layers see it."""
        return self._shapes.windowed_shape(shape) if self.is_windowed else shape

    def layout(self, shape: Shape) -> Layout:
        assert self.cache is not None
        own, dtype = self.own_shape(shape), self._programs.device.dtype
        sizes = own.query_len, own.context_len, own.capacity
        return Layout(self.cache.grid, *sizes, own.decodes, dtype, own.shared_len, self._shapes.is_unmasked)

    def first_key(self, shape: Shape) -> Callable[[int], int] | None:
        """From a row's first new position, the first that it attends to. None if the rows attend from their start."""
        if self.is_windowed:
            is_cut = not shape.decodes and self.own_shape(shape).context_len < shape.context_len
            return self._shapes.first_windowed_key if is_cut else None
        return self._shapes.first_key if self._shapes.skips_keys(shape) else None

    def places(self, table: PageTable) -> list[int]:
        return self.placement.places(table.pages_in(self.is_windowed))

    def prepare(self, batch: Batch) -> None:
        """Copy and clear pages for a step. What it attends to and does not write must be zero: NaN survives a mask."""
        size = self._shapes.page_size
        for copy in batch.copies:
            if copy.is_windowed == self.is_windowed:
                source, target = self.placement.places([copy.source, copy.target])
                self._copy_one(source, target)
                if copy.length < size:
                    self._clear(target, copy.length)
        for work in batch.rows.values():
            last, filled = divmod(work.stop, size)
            if filled and work.start <= last * size:
                self._clear(self.placement.place(work.request.table.pages_in(self.is_windowed)[last]))

    def bring_forward(self, batch: Batch) -> list[tuple[int, int]]:
        """Move the pages of a step that attends in place into its slice. Returns the places that were swapped."""
        size = self._shapes.page_size
        tables = attended_pages(batch.rows.values(), size, self.is_windowed)
        pairs = self.placement.bring_forward(tables, self.own_shape(batch.shape).context_len // size)
        self.swap(pairs)
        return pairs

    def swap(self, pairs: list[tuple[int, int]]) -> None:
        """Exchange the contents of each pair of places."""
        for start in range(0, len(pairs), SWAPS_AT_ONCE):
            some = pairs[start : start + SWAPS_AT_ONCE]
            some += [(SCRATCH, SCRATCH)] * (SWAPS_AT_ONCE - len(some))
            firsts, seconds = zip(*some, strict=True)
            self._copy(PAGE_SWAP, [*firsts, *seconds], [*seconds, *firsts])

    def warm_up(self, name: str) -> None:
        """Run a program on the first page, if it is one of this pool's."""
        if name == self.prefix + PAGE_RESET:
            self._clear(SCRATCH)
        elif name == self.prefix + PAGE_COPY:
            self._copy_one(SCRATCH, SCRATCH)
        elif name == self.prefix + PAGE_SWAP:
            self.swap([(SCRATCH, SCRATCH)])

    def _clear(self, place: int, start: int = 0) -> None:
        assert self.cache is not None
        if self._is_on_host:
            self.cache.clear_host_page(place, start)
        else:
            self._launch(PAGE_RESET, self._clear_page, {"page": [place], "start": [start]})

    def _copy_one(self, source: int, target: int) -> None:
        assert self.cache is not None
        if self._is_on_host:
            self.cache.copy_host_page(source, target)
        else:
            self._copy(PAGE_COPY, [source], [target])

    def _copy(self, name: str, sources: list[int], targets: list[int]) -> None:
        self._launch(name, self._copy_page, {"source": sources, "target": targets})

    def _launch(self, name: str, method: Callable[..., Tensor], columns: Columns) -> None:
        is_graph = self._shapes.captures_page_work and self._programs.device.captures
        run_on_columns(self._programs, self.prefix + name, method, columns, capture=True if is_graph else None)

    # What follows runs on the device.

    def _clear_page(self, _: str, inputs: dict[str, Tensor]) -> Tensor:
        assert self.cache is not None
        self.cache.clear_page(inputs["page"], inputs["start"])
        return inputs["page"]

    def _copy_page(self, _: str, inputs: dict[str, Tensor]) -> Tensor:
        assert self.cache is not None
        self.cache.copy_page(inputs["source"], inputs["target"])
        return inputs["target"]
