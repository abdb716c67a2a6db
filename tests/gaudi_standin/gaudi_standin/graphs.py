"""An HPU graph is the list of kernel calls seen at capture, on the very buffers seen then."""

import contextlib

import torch

from gaudi_standin import recipes, settings, stats
from gaudi_standin.execution import state
from gaudi_standin.tensors import allocation_of, tensors_in

_REPEATED_BY_REPLAY = ("ops", "collectives", "view_writes", "graph_view_writes")


class Recording:
    def __init__(self, dry_run):
        self.dry_run = dry_run
        self.calls = []
        self.created, self.used, self.written = set(), set(), set()  # holding an allocation keeps it in use
        self.counts = {}
        self._counts_before = stats.snapshot()
        self._bytes_before = []

    def add(self, kernel, args, kwargs, result, operands):
        """`result` is what a replay must overwrite, or None if the kernel writes in place."""
        self.calls.append((kernel, args, kwargs, result))
        self.used.update(allocation_of(tensor) for tensor in tensors_in(operands) if not tensor.is_cpu)

    def note_write(self, allocation):
        if self.dry_run and allocation not in self.written and allocation not in self.created:
            storage = allocation.base.untyped_storage()
            self._bytes_before.append((storage, storage.clone()))
        self.written.add(allocation)

    def finish(self):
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


class HPUGraph:
    def __init__(self):
        self.recording = None

    def capture_begin(self, dry_run=False):
        settings.refuse_late_changes()
        if state.recording is not None:
            raise RuntimeError("an HPU graph capture is already in progress")
        if self.recording is not None:
            raise RuntimeError("this HPU graph was already captured; reset it first")
        recipes.flush()
        state.recording = self.recording = Recording(dry_run)

    def capture_end(self):
        if self.recording is None or state.recording is not self.recording:
            raise RuntimeError("this HPU graph is not being captured")
        state.recording = None
        self.recording.finish()
        recipes.flush()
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
        self.recording = None


@contextlib.contextmanager
def graph(hpu_graph, stream=None, dry_run=False):
    hpu_graph.capture_begin(dry_run)
    try:
        yield
    finally:
        hpu_graph.capture_end()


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
