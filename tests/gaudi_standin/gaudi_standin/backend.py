"""Registers the device with torch, which takes one from Python only in later releases.

There it is the spare PrivateUse1 device, renamed. Before, it is torch's own HPU type, with the help of backend.cpp.
"""

from pathlib import Path

import torch
from torch.utils import backend_registration

if hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
    DISPATCH_KEY = "PrivateUse1"
    DEVICE = torch.device("privateuseone", 0)  # prints as hpu:0 once the backend is renamed

    def empty_tensor(dtype):
        return torch._C._acc.create_empty_tensor((0,), dtype)

    def reduction_code(reduction):
        return reduction.op()

    def register(device_module):
        backend_registration._setup_privateuseone_for_python_backend("hpu", device_module)

else:
    from torch.utils import cpp_extension

    cpp_extension.load("gaudi_standin", [str(Path(__file__).with_suffix(".cpp"))], is_python_module=False)
    DISPATCH_KEY = "HPU"
    DEVICE = torch.device("hpu", 0)
    empty_tensor = torch.ops.gaudi_standin.empty_tensor.default
    reduction_code = torch.ops.gaudi_standin.reduction_code.default

    def register(device_module):
        device_module._lazy_init = device_module.init
        torch._register_device_module("hpu", device_module)
        torch._C._get_accelerator = lambda check=False: torch.device("hpu")  # a barrier goes by this
        seed_others = torch.manual_seed

        def manual_seed(seed):  # torch does not seed this device, so the bridge wraps this too
            device_module.manual_seed_all(seed)
            return seed_others(seed)

        torch.manual_seed = manual_seed
