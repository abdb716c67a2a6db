"""The flags of prompt files and datasets, and which other flags go with them."""

import argparse
import logging

from optimum_gen.cli import idle_flags, timed_run
from optimum_gen.cli.parsing import SWITCH, at_least
from optimum_gen.errors import InputError
from optimum_gen.options import Options

logger = logging.getLogger(__name__)

SOURCES = ("--prompt_file", "--dataset_name")
NEEDS_SOURCE = {
    "--output_file": SOURCES,
    "--resume": SOURCES,
    "--same_model": ("--resume",),
    "--column_name": SOURCES,
    "--keep_columns": SOURCES,
    "--served_model_name": ("--prompt_file",),
    "--encoding": SOURCES,
    "--dataset_max_samples": ("--dataset_name",),
    "--run_partial_dataset": ("--dataset_name",),
}
REFUSED_IN_JOBS = {
    "--prompt": "Put the prompt in the file.",
    "--stream": "Results are written as they finish.",
    "--simulate_dyn_prompt": "It needs a timed run, with --prompt.",
    "--verify": "Verify a few prompts with --prompt.",
}


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("prompt files and results").add_argument
    add("--prompt_file", metavar="FILE", help="run each prompt of a .txt, .jsonl, .json, .csv or .tsv file; - is stdin")
    add("--output_file", metavar="FILE", help="write a JSON line for each prompt here, in input order")
    add("--resume", **SWITCH, help="continue --output_file where an earlier run stopped")
    add("--same_model", **SWITCH, help="with --resume, confirm that this model began a file that records no model")
    add("--encoding", help="the prompts' encoding (default: UTF-8, or what its byte-order mark says)")
    add(
        "--keep_columns",
        nargs="*",
        metavar="NAME",
        help="copy only these columns to the results (default: all that are not settings)",
    )
    add("--served_model_name", metavar="NAME", help="the `model` of records and requests (default: MODEL as given)")
    add_dataset_flags(parser)


def add_dataset_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("datasets").add_argument
    add("--dataset_name", metavar="NAME[:SUBSET]", help="run each row of a Hub or local dataset")
    add("--column_name", metavar="NAME", help="the column of prompts (default: prompt, else the only text column)")
    add("--dataset_max_samples", type=at_least(-1), default=-1, metavar="N", help="a sample of N rows, drawn by --seed")
    add("--run_partial_dataset", **SWITCH, help="stop after --n_iterations batches of the dataset")


def is_requested(args: argparse.Namespace) -> bool:
    flags = idle_flags.given(args, add_job_flags)
    for flag in flags:
        if flag in NEEDS_SOURCE and not set(NEEDS_SOURCE[flag]) & set(flags):
            raise InputError(f"{flag} needs {' or '.join(NEEDS_SOURCE[flag])}.")
    return bool(flags)


def run(args: argparse.Namespace, options: Options) -> int:
    _check_flags(args)
    from optimum_gen.cli import job_run

    return job_run.run(args, options)


def _check_flags(args: argparse.Namespace) -> None:
    if args.prompt_file is not None and args.dataset_name is not None:
        raise InputError("Give --prompt_file or --dataset_name, not both.")
    if "" in (args.prompt_file, args.dataset_name, args.output_file):
        raise InputError("--prompt_file, --dataset_name and --output_file cannot be empty.")
    if args.dataset_name in ("mlcommons", "openorca"):
        raise InputError(f"--dataset_name {args.dataset_name} reads a pickle. Export its prompts for --prompt_file.")
    if args.resume and args.output_file in (None, "-"):
        raise InputError("--resume needs --output_file.")
    if args.num_return_sequences > 1:
        raise InputError("A job gives one result for each prompt. Repeat prompts, and drop --num_return_sequences.")

    flags = idle_flags.given(args, timed_run.add_run_flags)
    if args.prompt is not None:
        flags.append("--prompt")
    for flag in REFUSED_IN_JOBS.keys() & flags:
        raise InputError(f"{flag} does not go with --prompt_file or --dataset_name. {REFUSED_IN_JOBS[flag]}")
    acting = {"--show_graphs_count", "--show_expert_load"}
    acting |= {"--warmup"} if args.warmup == 0 else set()
    acting |= {"--n_iterations"} if args.run_partial_dataset else set()
    if idle := [flag for flag in flags if flag not in acting]:
        logger.warning("No effect in a job, which makes one pass and writes to --output_file: %s", " ".join(idle))
