"""What the device is in the middle of, and the events whose meaning depends on it."""

import collections
import itertools
import os
import types
from typing import NamedTuple

import torch

from gaudi_standin import meter, recipes, settings, stats
from gaudi_standin.dynamo import hide_from_dynamo
from gaudi_standin.tensors import allocation_of, is_view

# `recording` is the capture in progress; `compiled_options` are those of the hpu_backend graph now running.
state = types.SimpleNamespace(recording=None, compiled_options=None)
fallback_ops = collections.Counter()
_being_sent, _being_received = collections.deque(), collections.deque()
_transfer_numbers = itertools.count()
_NOT_ARRIVED = 113


@hide_from_dynamo
def mark_step():
    settings.refuse_late_changes()
    if settings.LAZY:
        stats.count("mark_steps", "mark_step")
        recipes.flush()
        if state.recording is not None:
            state.recording.cut()


class Marker(NamedTuple):
    """A place in the device's queue of work."""

    transfers: int  # how many had been started
    flops: int


def mark_queue():
    return Marker(next(_transfer_numbers), stats.counts["flops"])


@hide_from_dynamo
def wait_for_device(cause, until=None):
    """Wait for all the work that was queued, or for that before a `Marker`."""
    settings.refuse_late_changes()
    if state.recording is not None:
        raise RuntimeError(f"host sync during HPU graph capture: {cause}")
    recipes.flush()
    count_sync(cause, until)


def start_sending(host):
    """The card may read `host` at any time until a sync has covered the copy."""
    _being_sent.append((next(_transfer_numbers), host, _bytes_of(host)))


def start_receiving(host, values):
    """`host` holds junk until a sync has covered the copy."""
    _being_received.append((next(_transfer_numbers), host, values.clone()))
    return host.fill_(_NOT_ARRIVED)


def count_sync(cause, until=None):
    until = until or mark_queue()
    stats.count("syncs", cause)
    if stats.counts["flops"] == until.flops:  # no product is queued behind what the host waits for
        stats.count("idle_syncs", cause)
    if state.recording is None:
        meter.settle()
    with torch.inference_mode():
        for host, values in _take_before(until, _being_received):
            host.copy_(values)
    for host, sent in _take_before(until, _being_sent):
        if not torch.equal(_bytes_of(host), sent):
            raise RuntimeError(
                f"a host tensor of shape {tuple(host.shape)} was changed while a non-blocking copy was sending it"
            )


def _take_before(marker, transfers):
    taken = []
    while transfers and transfers[0][0] < marker.transfers:
        taken.append(transfers.popleft()[1:])
    return taken


def _bytes_of(host):
    return host.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def fall_back_to_cpu(name):
    if state.recording is not None:
        raise RuntimeError(f"CPU fallback during HPU graph capture: {name}")
    if os.environ.get("PT_HPU_PLACE_ON_CPU") == "none":
        raise RuntimeError(f"CPU fallback with PT_HPU_PLACE_ON_CPU=none: {name}")
    fallback_ops[name] += 1
    stats.count("cpu_fallbacks", name)
    recipes.flush()


def note_write(tensor, name):
    """Call before an op changes `tensor` in place."""
    if is_view(tensor):
        stats.count("view_writes", name)
        if state.recording is not None or state.compiled_options is not None:
            stats.count("graph_view_writes", name)
    if state.recording is not None:
        state.recording.note_write(allocation_of(tensor))
