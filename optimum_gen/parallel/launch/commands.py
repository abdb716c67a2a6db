"""The command lines of the three launchers, and of ssh."""

import base64
import importlib.util
import json
import os
import re
import shlex
import shutil
import sys

from optimum_gen.errors import InputError
from optimum_gen.extras import install_command
from optimum_gen.parallel.launch.hardware import all_cores, usable_cores
from optimum_gen.parallel.launch.job import Job

_SECRET_FLAGS = ("--token", "--api_key", "--api_keys", "--metrics_key", "--hf_token", "--hub_token")
# lm-eval's flags hold theirs among other settings, as `a=b,token=SECRET` or as JSON.
_SECRET_SETTING = re.compile(r"""((?:^|[\s,={"'])(?:token|api_key|auth_token)["']?\s*[=:]\s*["']?)[^\s,"'}]+""")


def check_installed(job: Job) -> None:
    if job.launcher == "deepspeed" and importlib.util.find_spec("deepspeed") is None:
        raise InputError(
            f"--use_deepspeed needs DeepSpeed. Install it with `{install_command('deepspeed')}` (on Gaudi, "
            "Intel's fork), or leave the flag out and give the script --parallel_strategy tp."
        )
    if job.launcher == "mpi" and shutil.which("mpirun") is None:
        raise InputError("--use_mpi needs mpirun on PATH. Install Open MPI, or use --use_deepspeed.")


def launcher_command(job: Job) -> list[str]:
    """Starts this host's ranks when followed by a script or `-m module`."""
    if job.launcher == "mpi":
        return ["mpirun", "-n", str(job.world_size), *_mpi_binding(job), "--allow-run-as-root", sys.executable, "-u"]
    meeting = [f"--master_addr={job.addresses[0]}", f"--master_port={job.port}"]
    if job.launcher == "torchrun":
        return [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={job.world_size}", *meeting]
    # The `deepspeed` command would only start this module on each host, after an import of its own.
    world = json.dumps({host: list(range(count)) for host, count in job.slots.items()})
    return [
        *(sys.executable, "-m", "deepspeed.launcher.launch"),
        f"--world_info={base64.urlsafe_b64encode(world.encode()).decode()}",
        f"--node_rank={job.host_index}",
        *meeting,
        "--no_local_rank",
    ]


def with_program(job: Job, program: list[str]) -> list[str]:
    if job.launcher == "deepspeed" and program[0] == "-m":
        program = ["--module", *program[1:]]
    return [*launcher_command(job), *program]


def _mpi_binding(job: Job) -> list[str]:
    cores = usable_cores()
    if cores < job.world_size or cores < all_cores():
        return ["--oversubscribe", "--bind-to", "none"]
    return ["--bind-to", "core", "--map-by", f"slot:PE={cores // job.world_size}"]


def ssh_command(host: str, command: list[str], python_path: str) -> list[str]:
    """Runs `command` on `host` in our working directory. Options come from where DeepSpeed's users keep them."""
    if shutil.which("ssh") is None:
        raise InputError("a hostfile with several hosts needs ssh on PATH")
    options = shlex.split(os.environ.get("PDSH_SSH_ARGS_APPEND", ""))
    options += ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10"]
    options += ["-o", "ServerAliveInterval=2", "-o", "ServerAliveCountMax=3"]
    remote = shlex.join(["exec", "env", f"PYTHONPATH={python_path}", *command])
    return ["ssh", *options, host, f"cd {shlex.quote(os.getcwd())} && {remote}"]


def announcement(command: list[str]) -> str:
    """The line that optimum-habana prints, quoted for a shell and without secrets."""
    shown = []
    for previous, argument in zip(["", *command], command, strict=False):
        flag, equals, _ = argument.partition("=")
        if _is_secret(previous):
            argument = "HIDDEN"
        elif equals and _is_secret(flag):
            argument = f"{flag}=HIDDEN"
        shown.append(_SECRET_SETTING.sub(r"\1HIDDEN", argument))
    line = f"DistributedRunner run(): command = {shlex.join(shown)}"
    return line.encode(errors="backslashreplace").decode()


def _is_secret(flag: str) -> bool:
    """argparse also takes a flag's first letters, and we take hyphens for underscores."""
    flag = flag[:2] + flag[2:].replace("-", "_")
    return len(flag) >= len("--tok") and any(secret.startswith(flag) for secret in _SECRET_FLAGS)
