"""The flags that say how tokens are picked and when text ends."""

import argparse

from optimum_gen.cli import idle_flags
from optimum_gen.cli.parsing import add_declared
from optimum_gen.keywords.declaring import declared
from optimum_gen.params import BEAMS, CONSTRAINTS, END_STRINGS, SAMPLING, SamplingParams


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    add_declared(parser, SamplingParams, "sampling and stopping")


def read_params(args: argparse.Namespace, ignore_eos_by_default: bool) -> SamplingParams:
    given = {name: getattr(args, name) for name in declared(SamplingParams) if getattr(args, name, None) is not None}
    given = {"top_k": 0, "ignore_eos": ignore_eos_by_default and not given.keys() & CONSTRAINTS} | given
    params = SamplingParams(**given, is_chat=getattr(args, "use_chat_template", False))
    is_met = {SAMPLING: params.do_sample, BEAMS: params.num_beams > 1, END_STRINGS: bool(params.end_strings)}
    idle_flags.warn(SamplingParams, args, is_met)
    return params
