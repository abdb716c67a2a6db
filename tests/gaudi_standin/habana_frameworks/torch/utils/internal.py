import torch
from gaudi_standin import settings


def is_lazy():
    if not torch.compiler.is_compiling():
        settings.refuse_late_changes()
    return settings.LAZY
