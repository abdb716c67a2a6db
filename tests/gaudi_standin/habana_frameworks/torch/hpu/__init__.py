"""The device module, which is also `torch.hpu`."""

import torch
from gaudi_standin import execution, settings
from gaudi_standin.attention import sdp_kernel  # noqa: F401

from . import metrics, random  # noqa: F401
from .memory import (  # noqa: F401
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_max_memory_allocated,
    reset_peak_memory_stats,
)
from .random import get_rng_state, manual_seed, manual_seed_all, set_rng_state  # noqa: F401
from .streams import Event, Stream, current_stream, default_stream, stream  # noqa: F401

if settings.LAZY:
    from gaudi_standin.graph_wrapper import wrap_in_hpu_graph, wrap_in_hpu_graph_func  # noqa: F401
    from gaudi_standin.graphs import HPUGraph, graph, make_graphed_callables  # noqa: F401


def is_available():
    return settings.CARDS > 0


def is_initialized():
    return is_available()


def init():
    """There is no card to acquire."""


def device_count():
    return settings.CARDS


def current_device():
    return 0


def set_device(device):
    """Chooses the process's card. Its tensors are on hpu:0 whichever that is."""
    index = device if isinstance(device, int) else torch.device(device).index or 0
    if index >= settings.CARDS:
        raise AssertionError(f"there is no card {index}: this host has {settings.CARDS}")


def get_device_name(device=None):
    return settings.CARD if is_available() else ""


def get_device_capability(device=None):
    return "{}.{}.0".format(*settings.RELEASE)


def get_device_properties(device=None):
    return f"(dramSize={settings.MEMORY}, deviceType={settings.CARD})"


def is_bf16_supported():
    return True


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def synchronize():
    execution.wait_for_device("synchronize")


def _is_in_bad_fork():
    return False
