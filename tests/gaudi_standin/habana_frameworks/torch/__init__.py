"""Importing this, or anything under it, installs the device."""

import atexit

import torch  # noqa: F401 - first, so that its autoload finds this module already under way

# isort: split
from gaudi_standin import compile_backend, device, four_bit, fp8, hccl, moe, profiler, stats  # noqa: F401

from . import core, distributed, hpex, hpu, utils  # noqa: F401

device.install(hpu)
compile_backend.install()
hccl.install()
profiler.install()
atexit.register(stats.write_file)
