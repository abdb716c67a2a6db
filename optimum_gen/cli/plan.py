"""`optimum-gen plan`: memory, graphs and speed ceilings, from config.json alone."""

import argparse

from optimum_gen.cli import model_flags, sampling_flags
from optimum_gen.cli.console import console
from optimum_gen.cli.parsing import Parser, at_least
from optimum_gen.errors import InputError
from optimum_gen.planning.cards import CARDS


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        usage="%(prog)s MODEL [--card CARD] [--world_size N] [flags]",
        description="Work out what a timed run of run_generation.py needs on Gaudi. It reads only config.json.",
    )
    add = parser.add_argument_group("cards and prompts").add_argument
    add("--card", type=str.lower, choices=list(CARDS), default="gaudi2", help="default: gaudi2")
    add("--world_size", type=at_least(1), default=1, help="the number of cards (default: 1)")
    add("--max_input_tokens", type=at_least(1), default=128, help="the length of every prompt (default: 128)")
    sampling_flags.add_sampling_flags(parser)
    model_flags.add_model_flags(parser, positional=True)
    return parser


def main(argv: list[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    with console(args):
        name, options = model_flags.model_name(args), model_flags.read_options(args)
        params = sampling_flags.read_params(args, ignore_eos_by_default=True)
        if options.device not in (None, "hpu"):
            raise InputError(f"A plan is for the Gaudi card that --card names. Drop --device {options.device}.")

        from optimum_gen.model_files import ModelFiles, find_architecture
        from optimum_gen.planning.plan import Plan
        from optimum_gen.planning.report import describe

        config = ModelFiles(name, args.model_revision, args.token, args.trust_remote_code).read_config()
        family, architecture = find_architecture(config)
        if family is None:
            raise InputError(f"Model type {config.model_type!r} has no family here, so its run cannot be planned.")
        cards = {"card": CARDS[args.card], "ranks": args.world_size}
        plan = Plan(config, family, architecture, options, params, prompt_tokens=args.max_input_tokens, **cards)
        print(f"{name} ({config.model_type}) on {args.world_size} x {args.card}", *describe(plan), sep="\n")
    return 0
