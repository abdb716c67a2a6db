"""The flags that say how tokens are picked and when text ends."""

import argparse
from collections.abc import Collection

from optimum_gen.cli import idle_flags
from optimum_gen.cli.parsing import add_declared
from optimum_gen.keywords.declaring import declared
from optimum_gen.params import BEAMS, CONSTRAINTS, END_STRINGS, SAMPLING, SamplingParams


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    add_declared(parser, SamplingParams, "sampling and stopping")


def read_params(args: argparse.Namespace, ignore_eos_by_default: bool) -> SamplingParams:
    given = {name: getattr(args, name) for name in declared(SamplingParams) if getattr(args, name, None) is not None}
    given = {"top_k": 0, "ignore_eos": ignore_eos_by_default and not given.keys() & CONSTRAINTS} | given
    return SamplingParams(**given, is_chat=getattr(args, "use_chat_template", False))


def warn_of_idle(args: argparse.Namespace, own: Collection[str] = ()) -> None:
    """`own` names the settings that a job's records have, beside which a flag may act after all."""
    is_met = {
        SAMPLING: args.do_sample or "do_sample" in own,
        BEAMS: args.num_beams > 1 or "num_beams" in own,
        END_STRINGS: bool(args.end_strings) or "end_strings" in own or "stop_token_ids" in own,
    }
    idle_flags.warn(SamplingParams, args, is_met)
