"""The flags that run several copies of a model."""

import argparse
import functools

from optimum_gen.cli import model_flags
from optimum_gen.cli.console import SERVER_KEYS
from optimum_gen.cli.parsing import add_declared
from optimum_gen.keywords.declaring import declared
from optimum_gen.options import HUB_KEYWORDS, Options
from optimum_gen.replicas.settings import ReplicaOptions
from optimum_gen.startup.state import Startup


def add_replica_flags(parser: argparse.ArgumentParser) -> None:
    add_declared(parser, ReplicaOptions, "replicas")


def read_replica_options(args: argparse.Namespace) -> ReplicaOptions:
    return ReplicaOptions(**{name: getattr(args, name) for name in declared(ReplicaOptions)})


def start(args: argparse.Namespace, options: Options, is_live: bool = False) -> Startup:
    """As `model_flags.start`, which each replica then calls for itself. `is_live` is for tokens as they are made."""
    if (replica_options := read_replica_options(args)).replicas is None:
        return model_flags.start(args, options)
    from optimum_gen.startup.replicated import open_replicated

    without_keys = vars(args) | dict.fromkeys(SERVER_KEYS)
    start_one = functools.partial(model_flags.start, argparse.Namespace(**without_keys))
    hub = {name: getattr(args, name) for name in HUB_KEYWORDS}
    return open_replicated(
        replica_options, start_one, options, model_flags.model_name(args), args.tokenizer, is_live, **hub
    )
