"""Counts the bytes and FLOPs of device ops, by the rules in costs.py.

`bytes_all` takes every op as unfused. `bytes_heavy` takes light ops as perfectly fused: a chain of them costs nothing
until a heavy op needs its result in memory. The chain then reads its sources once, and writes that result.
"""

import collections
import contextlib
import types

from gaudi_standin import costs, stats
from gaudi_standin.memory import Allocation
from gaudi_standin.tensors import allocation_of

COUNTERS = ("bytes_heavy", "bytes_all", "flops")
# `ledgers` get every charge, and `captured` those that a replay of the graph being captured will repeat.
_open = types.SimpleNamespace(ledgers=None, captured=None)


class Ledger(collections.Counter):
    """Amounts by (counter, op)."""

    def total_of(self, counter):
        return sum(amount for (name, _), amount in self.items() if name == counter)


class _Deferred:
    """A light op that `bytes_heavy` has not been charged for."""

    __slots__ = ("name", "parents", "reads", "written")

    def __init__(self, name, reads, parents, written):
        self.name, self.written = name, written
        self.reads, self.parents = reads, parents  # bytes by place in memory; the deferred ops that it reads from


@contextlib.contextmanager
def itemizing():
    """Yields a list of ledgers. Each upload starts another, so each program of the host has its own."""
    _open.ledgers = [Ledger()]
    try:
        yield _open.ledgers
    finally:
        _open.ledgers = None


def note_upload():
    if _open.ledgers is not None:
        _open.ledgers.append(Ledger())


def settle():
    """At a sync, and at either end of a capture. Every tensor is in memory from now on, and counts as state."""
    Allocation.current_era += 1


def begin_capture():
    """Returns the ledger that each replay must `repeat`."""
    settle()
    _open.captured = Ledger()
    return _open.captured


def end_capture():
    settle()
    _open.captured = None


def repeat(ledger):
    for (counter, name), amount in ledger.items():
        add(counter, name, amount)


def add(counter, name, amount, is_repeated=True):
    stats.counts[counter] += amount
    if _open.ledgers is not None:
        _open.ledgers[-1][counter, name] += amount
    if is_repeated and _open.captured is not None:
        _open.captured[counter, name] += amount


def charge_collective(name, tensors):
    """By the size of its result. What crosses the links depends on the algorithm, which is not modelled."""
    add("collective_bytes", name, costs.total_size(tensors))


def charge_by_values(name, rule, host_args):
    cost = rule(host_args)
    for counter, amount in zip(COUNTERS, (cost.bytes, cost.bytes, cost.flops), strict=True):
        add(counter, name, amount, is_repeated=False)


def charge(name, call, cost):
    add("bytes_all", name, cost.bytes)
    if not cost.is_heavy:
        _defer(name, call)
        return
    add("bytes_heavy", name, cost.bytes)
    add("flops", name, cost.flops)
    for tensor in call.inputs:
        _materialize(allocation_of(tensor))


def _deferred_writes(allocation):
    return allocation.deferred if allocation.era == Allocation.current_era else ()


def _defer(name, call):
    reads, parents = {}, []
    for tensor in call.inputs:
        allocation = allocation_of(tensor)
        writes = _deferred_writes(allocation)
        if any(write.reads is not None for write in writes):
            parents += writes
        else:
            size = costs.size(tensor)
            reads[allocation.number, tensor.storage_offset(), size] = size
    for tensor in call.outputs:
        allocation = allocation_of(tensor)
        write = _Deferred(name, reads, parents, costs.size(tensor))
        if allocation.era != Allocation.current_era:  # state outlives the step, so a write to it cannot be fused away
            _charge_chain([write])
        elif write.written < allocation.size:
            allocation.deferred += (write,)
        else:
            allocation.deferred = (write,)


def _materialize(allocation):
    if writes := _deferred_writes(allocation):
        allocation.deferred = ()
        _charge_chain(writes)


def _charge_chain(writes):
    """Charges these writes, and the reads of every deferred op behind them that has not been charged yet."""
    reads, unvisited = {}, list(writes)
    while unvisited:
        op = unvisited.pop()
        if op.reads is not None:
            reads.update(op.reads)
            unvisited += op.parents
            op.reads = op.parents = None
    add("bytes_heavy", f"{writes[-1].name} (fused chain)", sum(reads.values()) + sum(op.written for op in writes))
