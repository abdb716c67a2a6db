"""The flags that say how tokens are picked and when text ends."""

import argparse
from collections.abc import Collection

from optimum_gen.cli import idle_flags
from optimum_gen.cli.parsing import add_declared
from optimum_gen.keywords.declaring import declared
from optimum_gen.params import BEAMS, CONSTRAINTS, DEFAULT_NEW_TOKENS, END_STRINGS, SAMPLING, SamplingParams


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    add_declared(parser, SamplingParams, "sampling and stopping")


def use_habana_defaults(parser: argparse.ArgumentParser) -> None:
    """optimum-habana's script always gives these three, so the checkpoint's own values do not count there."""
    defaults = {"max_new_tokens": DEFAULT_NEW_TOKENS, "num_beams": 1}
    parser.set_defaults(**defaults, script_defaults=defaults, default_top_k=0)


def read_params(args: argparse.Namespace, ignore_eos_by_default: bool) -> SamplingParams:
    given = {name: getattr(args, name) for name in declared(SamplingParams) if getattr(args, name, None) is not None}
    if ignore_eos_by_default:  # a timed run, which makes the same number of tokens with every checkpoint
        given = {"max_new_tokens": DEFAULT_NEW_TOKENS, "ignore_eos": not given.keys() & CONSTRAINTS} | given
    given.setdefault("top_k", getattr(args, "default_top_k", None))  # apart, so as not to count as an idle flag
    return SamplingParams(**given, is_chat=getattr(args, "use_chat_template", False))


def warn_of_idle(args: argparse.Namespace, own: Collection[str] = ()) -> None:
    """`own` names the settings that a job's records have, beside which a flag may act after all."""
    is_met = {
        SAMPLING: args.do_sample or "do_sample" in own,
        BEAMS: (args.num_beams or 1) > 1 or "num_beams" in own,
        END_STRINGS: bool(args.end_strings) or "end_strings" in own or "stop_token_ids" in own,
    }
    idle_flags.warn(SamplingParams, args, is_met)
