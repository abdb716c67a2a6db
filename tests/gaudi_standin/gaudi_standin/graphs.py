"""An HPU graph is the list of kernel calls seen at capture, on the very buffers seen then.

A graph keeps every tensor that is alive at one of its cuts, or at its end (`HPUGraph::mark_step` in HPUGraph.cpp).
Freeing or resetting any graph during a capture makes `capture_end` raise here, where a card would stop recording and
say nothing (`HPUGraph::destroy` and `~HPUGraph`; hpu/graphs.py).
"""

import contextlib
import gc
import weakref

import torch

from gaudi_standin import meter, recipes, settings, stats
from gaudi_standin.execution import state
from gaudi_standin.tensors import allocation_of, is_view, tensors_in

_REPEATED_BY_REPLAY = ("ops", "collectives", "view_writes", "graph_view_writes")


class Recording:
    """The calls hold host bytes only. What a graph costs on the card is the allocations that this object holds."""

    def __init__(self, dry_run, caches_tensors):
        self.dry_run, self.caches_tensors = dry_run, caches_tensors
        self.calls = []
        self.created, self.written, self._crossed_a_cut = weakref.WeakSet(), weakref.WeakSet(), weakref.WeakSet()
        self.inputs, self.kept = set(), set()  # made before the capture; made in it
        self.counts = {}
        self.was_interrupted = False
        self._counts_before = stats.snapshot()
        self._bytes_before = []
        self._charges = meter.begin_capture()

    def add(self, kernel, args, kwargs, result, operands):
        """`result` is what a replay must overwrite, or None if the kernel writes in place."""
        self.calls.append((kernel, args, kwargs, result))
        for tensor in tensors_in(operands):
            if tensor.is_cpu:
                continue
            allocation = allocation_of(tensor)
            if allocation not in self.created:
                self.inputs.add(allocation)
            elif allocation in self._crossed_a_cut and is_view(tensor):
                self.keep([allocation])

    def cut(self):
        if self.caches_tensors:
            self.keep(self.created)
        else:
            self._crossed_a_cut.update(self.created)

    def keep(self, allocations):
        for allocation in list(allocations):
            if allocation in self.created and allocation not in self.kept:
                self.kept.add(allocation)
                stats.counts["graph_bytes"] += allocation.size

    def note_write(self, allocation):
        if self.dry_run and allocation not in self.written and allocation not in self.created:
            storage = allocation.base.untyped_storage()
            self._bytes_before.append((storage, storage.clone()))
        self.written.add(allocation)

    def finish(self):
        self.cut()
        meter.end_capture()
        self.counts = {name: stats.counts[name] - self._counts_before[name] for name in _REPEATED_BY_REPLAY}
        while self._bytes_before:  # a dry run leaves no trace
            storage, before = self._bytes_before.pop()
            storage.copy_(before)

    def run(self):
        with torch.inference_mode(), torch._C.DisableTorchFunction():
            for kernel, args, kwargs, recorded in self.calls:
                result = kernel(*args, **kwargs)
                if isinstance(recorded, torch.Tensor):
                    recorded.copy_(result)
                elif recorded is not None:
                    for old, new in zip(tensors_in(recorded), tensors_in(result), strict=True):
                        old.copy_(new)
        for name, count in self.counts.items():
            stats.counts[name] += count
        meter.repeat(self._charges)


class HPUGraph:
    state = state  # module globals may be gone when __del__ runs at exit

    def __init__(self):
        self.recording, self.caches_tensors = None, True

    def capture_begin(self, dry_run=False):
        settings.refuse_late_changes()
        if state.recording is not None:
            raise RuntimeError("an HPU graph capture is already in progress")
        if self.recording is not None:
            raise RuntimeError("this HPU graph was already captured; reset it first")
        recipes.flush()
        state.recording = self.recording = Recording(dry_run, self.caches_tensors)

    def capture_end(self):
        if self.recording is None or state.recording is not self.recording:
            raise RuntimeError("this HPU graph is not being captured")
        state.recording = None
        self.recording.finish()
        recipes.flush()
        if self.recording.was_interrupted:
            raise RuntimeError("an HPU graph was freed or reset during this capture, so the rest went unrecorded")
        stats.count("graphs", f"{len(self.recording.calls)} ops")

    def replay(self, asynchronous=False):
        if state.recording is not None:
            raise RuntimeError("cannot replay an HPU graph during a capture")
        if self.recording is None:
            raise RuntimeError("this HPU graph has not been captured")
        recipes.flush()
        stats.count("replays", f"{len(self.recording.calls)} ops")
        self.recording.run()

    def reset(self):
        """The bridge clears its one capture flag here, whichever graph is capturing, and reports nothing."""
        if self.state.recording is not None:
            self.state.recording.was_interrupted = True
            if self.state.recording is self.recording:
                self.state.recording = None
        self.recording = None

    __del__ = reset


@contextlib.contextmanager
def capturing(hpu_graph, dry_run=False):
    hpu_graph.capture_begin(dry_run)
    try:
        yield
    finally:
        hpu_graph.capture_end()


def graph(hpu_graph, stream=None, dry_run=False):
    """Unlike the wrappers, this collects garbage first."""
    gc.collect()
    return capturing(hpu_graph, dry_run)


def make_graphed_callables(
    callables,
    sample_args,
    warmups=0,
    allow_unused_input=False,
    asynchronous=False,
    disable_tensor_cache=False,
    dry_run=False,
):
    raise NotImplementedError("make_graphed_callables captures a backward pass, and the stand-in is for inference")
