"""`serve --tensor_parallel_size N`: the command starts itself again, once for each rank."""

import argparse
import importlib.util
from collections.abc import Sequence

from optimum_gen.cli.parsing import at_least, group
from optimum_gen.cli.spellings import also_spelled
from optimum_gen.errors import InputError
from optimum_gen.keywords.declaring import Vllm
from optimum_gen.parallel.launch.job import MOST_RANKS, Job
from optimum_gen.parallel.launch.supervisor import supervise
from optimum_gen.parallel.placement import read_placement


def add_flag(parser: argparse.ArgumentParser) -> None:
    action = group(parser, "several cards")(
        "--tensor_parallel_size",
        type=at_least(1, most=MOST_RANKS),
        metavar="N",
        help="split the model over N cards of this host, and start a rank for each",
    )
    also_spelled(action, Vllm("--tensor-parallel-size", short="-tp"))


def settle(args: argparse.Namespace) -> bool:
    """Fit the other flags to this one. Returns whether the ranks have yet to be started."""
    size = args.tensor_parallel_size
    if size is None:
        return False
    if size > 1 and args.parallel_strategy == "none" and importlib.util.find_spec("deepspeed") is None:
        args.parallel_strategy = "tp"  # the same split, on plain torch.distributed
    if args.replicas is not None:
        if args.ranks_per_replica not in (1, size):
            raise InputError(f"--tensor_parallel_size is {size}, and --ranks_per_replica differs. Give one of them.")
        args.ranks_per_replica = size
        return False
    started = read_placement().size
    if started not in (1, size):
        raise InputError(f"--tensor_parallel_size is {size}, but the launcher has started {started} ranks.")
    return started < size


def run_ranks(args: argparse.Namespace, argv: Sequence[str]) -> int:
    """Serve on that many ranks, and return their exit status. Nothing of them is left running afterwards."""
    # The launcher finds the device among the arguments, and a config file would hide it.
    device = [] if args.device is None else [f"--device={args.device}"]
    program = ["-m", "optimum_gen", "serve", *device, *argv]
    return supervise(Job("torchrun", {"localhost": args.tensor_parallel_size}, program), is_service=True)
