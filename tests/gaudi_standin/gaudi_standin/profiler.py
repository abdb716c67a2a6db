"""Lets torch.profiler accept ProfilerActivity.HPU. The trace holds host activity only.

That `export_chrome_trace` takes only a path is from the bridge's issue 23, about release 1.24.2.
"""

import torch
from torch.profiler import ProfilerActivity


class Profile(torch.profiler.profile):
    def __init__(self, *, activities=None, **options):
        kept = [activity for activity in activities or () if activity != ProfilerActivity.HPU]
        super().__init__(activities=kept or [ProfilerActivity.CPU], **options)

    def export_chrome_trace(self, path):
        """The bridge's takes no other argument, though torch 2.13's own handler passes one."""
        super().export_chrome_trace(path)


def install():
    torch.profiler.profile = Profile
