"""`optimum-gen spawn`: runs a script on several cards, with the flags of optimum-habana's gaudi_spawn.py."""

import argparse
import importlib.util
import os
import sys
from typing import NoReturn

from optimum_gen.cli.commands import COMMANDS
from optimum_gen.cli.parsing import SWITCH, Parser
from optimum_gen.cli.spellings import with_underscores
from optimum_gen.errors import InputError
from optimum_gen.parallel.launch import commands, environment
from optimum_gen.parallel.launch.hostfile import read_hostfile
from optimum_gen.parallel.launch.job import MOST_RANKS, Job, Launcher
from optimum_gen.parallel.launch.supervisor import supervise
from optimum_gen.parallel.placement import other_launchers


def build_parser() -> Parser:
    parser = Parser(
        prog="optimum-gen spawn",
        usage="%(prog)s [flags] (COMMAND | SCRIPT | -m MODULE) [ARGUMENT ...]",
        description="Run a script, or a command of optimum-gen such as `generate`, once for each card. "
        "Without --use_deepspeed or --use_mpi, torchrun starts the ranks.",
        examples=[
            "optimum-gen spawn --world_size 8 serve MODEL",
            'optimum-gen spawn --world_size 2 generate MODEL --prompt "Once upon"',
            "optimum-gen spawn --world_size 8 --use_deepspeed my_script.py",
        ],
    )
    add = parser.add_argument
    add("--world_size", type=int, default=1, metavar="N", help="the number of ranks, one for each card (default: 1)")
    add("--use_deepspeed", **SWITCH, help="start the ranks with DeepSpeed's launcher")
    add("--use_mpi", **SWITCH, help="start the ranks with Open MPI's mpirun")
    add("--hostfile", metavar="FILE", help="lines of `HOST slots=N`; needs --use_deepspeed and replaces --world_size")
    add("--master_port", type=int, default=0, metavar="PORT", help="where the ranks meet (default: a free port)")
    add("-m", "--module", **SWITCH, help="run a module, as `python -m` does")
    return parser


def parse_job(argv: list[str]) -> Job:
    options, program = _parse_up_to_program(argv)
    if options.use_deepspeed and options.use_mpi:
        raise InputError("--use_deepspeed and --use_mpi name different launchers; give one of them")
    if options.hostfile is not None and not options.use_deepspeed:
        raise InputError("--hostfile needs --use_deepspeed")
    if options.world_size < 1 and options.hostfile is None:
        raise InputError(f"--world_size must be at least 1, not {options.world_size}")
    if options.world_size > MOST_RANKS:
        raise InputError(f"--world_size must be at most {MOST_RANKS}, the limit for one host")
    if not 0 <= options.master_port <= 65535:
        raise InputError(f"--master_port must be between 1 and 65535, not {options.master_port}")
    launcher: Launcher = "deepspeed" if options.use_deepspeed else "mpi" if options.use_mpi else "torchrun"
    slots = {"localhost": options.world_size} if options.hostfile is None else read_hostfile(options.hostfile)
    return Job(launcher, slots, _resolve_program(program, options.module), options.master_port)


def _parse_up_to_program(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """argparse never sees the script's arguments: it would drop `--`, and reject `--use` as ambiguous."""
    parser = build_parser()
    switches = ("--use_deepspeed", "--use_mpi", "--module", "--help_all", "-m", "-h")
    start = 0
    while start < len(argv) and argv[start].startswith("-"):
        flag = with_underscores(argv[start])
        stands_alone = "=" in flag or any(switch.startswith(flag) for switch in switches)
        start += 1 if stands_alone else 2
    return parser.parse_args([argument for argument in argv[:start] if argument != "--"]), argv[start:]


def _resolve_program(program: list[str], is_module: bool) -> list[str]:
    if not program:
        raise InputError("name a script to run, as in: gaudi_spawn.py --world_size 2 run_generation.py ...")
    name = program[0]
    if is_module:
        package = name.partition(".")[0]
        in_this_folder = os.path.isdir(package) or os.path.isfile(f"{package}.py")
        if not (package.isidentifier() and (in_this_folder or importlib.util.find_spec(package))):
            raise InputError(f"cannot find the module {name}")
        return ["-m", *program]
    if os.path.isfile(name) or os.path.isfile(os.path.join(name, "__main__.py")):
        return program
    if name in COMMANDS:
        return ["-m", "optimum_gen", *program]
    raise InputError(f"cannot find the script {name}")


def _become_script(job: Job) -> NoReturn:
    command = [sys.executable, *job.program]
    print(commands.announcement(command), file=job.announcement_stream, flush=True)
    alone = {"WORLD_SIZE": "1"} if other_launchers() else {}  # such as the srun that started us
    os.execve(sys.executable, command, environment.inherited() | alone)


def main(argv: list[str] | None = None) -> int:
    job = parse_job(sys.argv[1:] if argv is None else argv)
    if job.world_size == 1 and job.launcher != "deepspeed":
        _become_script(job)
    return supervise(job)
