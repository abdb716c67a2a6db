"""The variables that each kind of process needs, so that the user sets none."""

import os
import site
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from optimum_gen.errors import InputError
from optimum_gen.files.text import read_text
from optimum_gen.parallel.launch.hardware import usable_cores
from optimum_gen.parallel.launch.job import Job
from optimum_gen.parallel.placement import LOOPBACK_INTERFACE
from optimum_gen.parallel.store import STORE_IS_SERVED

# The launcher imports torch and DeepSpeed, which would otherwise load the device's software.
LAUNCHER_ONLY = {"DS_ACCELERATOR": "cpu", "PT_HPU_AUTOLOAD": "0", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}

_CARRIED_PREFIXES = (
    *("QUANT_CONFIG", "PT_", "HABANA_", "HCCL_", "GC_KERNEL_PATH", "LD_LIBRARY_PATH", "NCCL_", "GLOO_", "UCX"),
    *("PYTHON", "HF_", "TRANSFORMERS_", "TOKENIZERS_", "TORCH", "OMP_", "DS_", "MLFLOW", "OPTIMUM_GEN_"),
)
_LEFT_BY_OTHER_LAUNCHERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "LOCAL_SIZE")


def inherited() -> dict[str, str]:
    """Our own variables, arranged so that a child finds this package and this Python's programs."""
    variables = {name: value for name, value in os.environ.items() if name not in _LEFT_BY_OTHER_LAUNCHERS}
    root = str(Path(__file__).parents[3])
    if root in sys.path and root not in (*site.getsitepackages(), site.getusersitepackages()):  # run from a clone
        folders = [folder for folder in variables.get("PYTHONPATH", "").split(os.pathsep) if folder]
        variables["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*folders, root]))
    programs, path = os.path.dirname(sys.executable), variables.get("PATH", os.defpath)
    if programs not in path.split(os.pathsep):
        variables["PATH"] = programs + os.pathsep + path
    return variables


def carried_to_other_hosts() -> dict[str, str]:
    """The variables that ssh would drop, and those in DeepSpeed's .deepspeed_env files."""
    variables = {name: value for name, value in inherited().items() if name.startswith(_CARRIED_PREFIXES)}
    return variables | {name: value.strip("\"'") for name, value in _deepspeed_env().items()}


def names_to_expand() -> list[str]:
    """As under DeepSpeed, a value in those files is for each host's shell. Other variables are plain text."""
    return [name for name, value in _deepspeed_env().items() if {"$", "`"} & set(value) and value[0] != "'"]


def _deepspeed_env() -> dict[str, str]:
    paths = [folder / os.environ.get("DS_ENV_FILE", ".deepspeed_env") for folder in (Path.home(), Path.cwd())]
    lines = [line for path in paths if path.is_file() for line in read_text(path).splitlines()]
    entries = [line.strip().removeprefix("export ").partition("=") for line in lines]
    return {name.strip(): value.strip() for name, equals, value in entries if equals and not name.startswith("#")}


def take_carried(job: Job) -> None:
    for name, value in job.variables.items():
        if name in job.to_expand:
            shell = subprocess.run(["bash", "-c", f'printf %s "{value}"'], input=b"", capture_output=True, check=False)
            if shell.returncode:
                raise InputError(f"the shell cannot expand {name} of .deepspeed_env")
            value = os.fsdecode(shell.stdout)
        os.environ[name] = value


def for_ranks(job: Job, device: str) -> dict[str, str | None]:
    """What each rank sets before its script starts; None unsets. A tuning value that the user set wins."""
    interface = LOOPBACK_INTERFACE if job.on_one_host else _interface_towards_peers(job)
    defaults = {
        "OMP_NUM_THREADS": str(max(1, usable_cores() // job.local_size)),
        "DS_ACCELERATOR": device,
        "GLOO_SOCKET_IFNAME": interface,
    }
    if device == "hpu":
        defaults["PT_HPU_ENABLE_LAZY_COLLECTIVES"] = "true"
    else:
        defaults["PT_HPU_AUTOLOAD"] = "0"
    if job.on_one_host:
        defaults["NCCL_SOCKET_IFNAME"] = defaults["HCCL_SOCKET_IFNAME"] = interface
    # DeepSpeed's launcher replaces the user's choice of GPUs with the first few.
    names = [*LAUNCHER_ONLY, "CUDA_VISIBLE_DEVICES", *defaults]
    return {name: os.environ.get(name, defaults.get(name)) for name in names} | {
        "MASTER_ADDR": job.addresses[0],
        "MASTER_PORT": str(job.port),
        "LOCAL_SIZE": str(job.local_size),
        STORE_IS_SERVED: "True",
    }


def _interface_towards_peers(job: Job) -> str:
    """Gloo would go by this host's own name, which many systems resolve to loopback."""
    peer = job.addresses[1 if job.host_index == 0 else 0]
    try:
        family, kind, _, _, address = socket.getaddrinfo(peer, job.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # looks up the route, and sends nothing
            own_address = probe.getsockname()[0]
    except OSError as error:
        raise InputError(
            f"cannot reach {peer} ({error.strerror}); the hostfile needs names or addresses that every host knows"
        ) from None
    interfaces = psutil.net_if_addrs().items()
    owners = (name for name, entries in interfaces if any(entry.address == own_address for entry in entries))
    return next(owners, LOOPBACK_INTERFACE)
