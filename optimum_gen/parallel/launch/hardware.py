"""What a host offers, found without loading a device into this process."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from optimum_gen.errors import InputError

_DEVICES = ("hpu", "cuda", "cpu")
_VISIBLE_CARDS = {"hpu": "HABANA_VISIBLE_MODULES", "cuda": "CUDA_VISIBLE_DEVICES"}


def requested_device(program: list[str]) -> str | None:
    """The script's own --device or -d, if it is one that we know."""
    device = None
    for argument, following in zip(program, [*program[1:], ""], strict=True):
        if argument == "--device" or (argument == "-d" and following in _DEVICES):  # -d may mean something else
            device = following
        elif argument.startswith("--device="):
            device = argument.partition("=")[2]
    kind = (device or "").partition(":")[0].lower()
    return kind if kind in _DEVICES else None


def choose_device(program: list[str], ranks: int) -> str:
    """The device that the ranks will use, once it is known to have a card for each."""
    requested = requested_device(program)
    if requested is not None:
        device = requested
    elif importlib.util.find_spec("habana_frameworks") is not None:
        device = "hpu"
    else:
        device = "cuda" if shutil.which("nvidia-smi") or os.path.exists("/dev/nvidiactl") else "cpu"
    cards = None if device == "cpu" else _count_cards(device)
    if device == "cuda" and requested is None and not cards:
        return "cpu"
    if cards is not None and ranks > cards:
        variable = _VISIBLE_CARDS[device]
        limit = f" ({variable}={os.environ[variable]})" if variable in os.environ else ""
        raise InputError(
            f"{ranks} ranks need a card each, but the number of {device} cards is {cards}{limit}. "
            "Start fewer ranks, or give the script --device cpu."
        )
    return device


def _count_cards(device: str) -> int | None:
    """None if the device's software does not load; the ranks will then say why."""
    modules = os.environ.get("HABANA_VISIBLE_MODULES", "")
    if device == "hpu" and modules.strip():
        return len(set(modules.replace(",", " ").split()))
    # A child, so that whatever the device's software takes is given back before the ranks start.
    child = subprocess.run(
        [sys.executable, "-c", f"import torch; print('\\ncards', torch.{device}.device_count())"],
        env=os.environ | {"PT_HPU_AUTOLOAD": "1" if device == "hpu" else "0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    counts = [int(line.split()[1]) for line in child.stdout.splitlines() if line.startswith(b"cards ")]
    return counts[-1] if counts else None


def all_cores() -> int:
    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def usable_cores() -> int:
    """Physical cores, less what an affinity mask or a container's quota takes away."""
    cores = all_cores()
    if sys.platform == "linux":
        cores = cores * len(os.sched_getaffinity(0)) // (os.cpu_count() or 1)
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):  # no such file, or "max"
        return max(1, cores)
    return max(1, min(cores, quota // period))
