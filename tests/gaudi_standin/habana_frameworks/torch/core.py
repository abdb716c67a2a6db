import torch
from gaudi_standin import execution, settings

from . import hpu  # noqa: F401 - DeepSpeed reaches it through this module


def mark_step(device_str="", sync=False):
    if settings.LAZY or not torch.compiler.is_compiling():
        execution.mark_step()


def hpu_set_env(model=None):
    """Only tunes a card's graph compiler."""


def hpu_initialize(model=None, mark_only_scales_as_const=False, optimizer=None, args=None):
    """Only tunes a card's graph compiler."""


hpu_set_inference_env = hpu_set_env
hpu_inference_initialize = hpu_initialize
