"""Prompt files and datasets."""

import argparse

from optimum_gen.errors import InputError
from optimum_gen.options import Options


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("prompt files and datasets").add_argument
    add("--dataset_name")


def is_requested(args: argparse.Namespace) -> bool:
    return args.dataset_name is not None


def run(args: argparse.Namespace, options: Options) -> int:
    raise InputError("--dataset_name is not supported. Use --prompt.")
