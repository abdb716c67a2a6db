"""What the device is in the middle of, and the events whose meaning depends on it."""

import collections
import os
import types

import torch

from gaudi_standin import meter, recipes, settings, stats
from gaudi_standin.dynamo import hide_from_dynamo
from gaudi_standin.tensors import allocation_of, is_view

# `recording` is the capture in progress; `compiled_options` are those of the hpu_backend graph now running.
state = types.SimpleNamespace(recording=None, compiled_options=None)
fallback_ops = collections.Counter()
_being_sent = []


@hide_from_dynamo
def mark_step():
    settings.refuse_late_changes()
    if settings.LAZY:
        stats.count("mark_steps", "mark_step")
        recipes.flush()
        if state.recording is not None:
            state.recording.cut()


@hide_from_dynamo
def wait_for_device(cause):
    settings.refuse_late_changes()
    if state.recording is not None:
        raise RuntimeError(f"host sync during HPU graph capture: {cause}")
    recipes.flush()
    count_sync(cause)


def start_sending(host):
    """The card may read `host` at any time until the next sync."""
    _being_sent.append((host, _bytes_of(host)))


def count_sync(cause):
    stats.count("syncs", cause)
    if state.recording is None:
        meter.settle()
    changed = [tuple(host.shape) for host, sent in _being_sent if not torch.equal(_bytes_of(host), sent)]
    _being_sent.clear()
    if changed:
        raise RuntimeError(f"a host tensor of shape {changed[0]} was changed while a non-blocking copy was sending it")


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
