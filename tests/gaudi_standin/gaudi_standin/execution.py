"""What the device is in the middle of, and the events whose meaning depends on it."""

import collections
import os
import types

from gaudi_standin import recipes, settings, stats
from gaudi_standin.dynamo import hide_from_dynamo
from gaudi_standin.tensors import allocation_of, is_view

# `recording` is the capture in progress; `compiled_options` are those of the hpu_backend graph now running.
state = types.SimpleNamespace(recording=None, compiled_options=None)
fallback_ops = collections.Counter()


@hide_from_dynamo
def mark_step():
    settings.refuse_late_changes()
    if settings.LAZY:
        stats.count("mark_steps", "mark_step")
        recipes.flush()


@hide_from_dynamo
def wait_for_device(cause):
    settings.refuse_late_changes()
    if state.recording is not None:
        raise RuntimeError(f"host sync during HPU graph capture: {cause}")
    stats.count("syncs", cause)
    recipes.flush()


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
