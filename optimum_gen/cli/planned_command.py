"""The command that runs what `optimum-gen plan` has planned, quoted for a shell."""

import argparse
import shlex
from collections.abc import Iterator
from typing import Any

from optimum_gen.cli import idle_flags, model_flags, sampling_flags
from optimum_gen.cli.console import SECRETS

JOB_FILES = ("--prompt_file", "prompts.txt", "--output_file", "results.jsonl")
NAMES_OF_THE_MODEL = ("model", "model_name_or_path")


def command_for(args: argparse.Namespace, given: dict[str, Any], ranks: int) -> str:
    """A server with `--server`, else a batch job with `--cards`, else a timed run. It leaves out the Hub token."""
    name = model_flags.model_name(args)
    model = f"--model_name_or_path={name}" if name.startswith("-") else name
    adders = [model_flags.add_model_flags]
    if args.server:  # whose requests bring their own sampling settings
        words = ["serve", model, *(["--warm_up_scoring"] if args.warm_up_scoring else [])]
    elif args.cards:
        words = ["generate", model, *JOB_FILES]
        given = given | {"batch_size": args.batch_size}
    else:
        words = ["generate", model, "--simulate_dyn_prompt", str(args.max_input_tokens)]
    actions = idle_flags.added(argparse.ArgumentParser(), *adders)
    if not args.server:
        actions += idle_flags.added(argparse.ArgumentParser(), sampling_flags.add_sampling_flags)
    for action in actions:
        if given.get(action.dest) is not None and action.dest not in (*SECRETS, *NAMES_OF_THE_MODEL):
            words += _words_of(action, given[action.dest])

    replicas = args.cards // ranks if args.cards else 1
    if replicas > 1:
        words += ["--replicas", str(replicas), "--ranks_per_replica", str(ranks)]
    elif ranks > 1:
        words = ["spawn", "--world_size", str(ranks), *words]
    return shlex.join(["optimum-gen", *words])


def _words_of(action: argparse.Action, value: Any) -> Iterator[str]:
    flag = action.option_strings[0]
    if value is True:
        yield flag
    elif value is False and isinstance(action, argparse.BooleanOptionalAction):
        yield f"--no-{flag.removeprefix('--')}"
    else:
        for text in map(str, value if isinstance(value, list) else [value]):
            yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]
