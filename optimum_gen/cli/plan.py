"""`optimum-gen plan`: memory, graphs and speed ceilings, from config.json alone."""

from optimum_gen.cli import generate, model_flags, planned_command, sampling_flags, serve
from optimum_gen.cli.console import console
from optimum_gen.cli.parsing import SWITCH, Parser, at_least
from optimum_gen.errors import InputError, require_integer
from optimum_gen.planning.cards import CARDS
from optimum_gen.replicas.settings import MOST

MOST_ROWS = 2**16


def build_parser() -> Parser:
    parser = Parser(
        prog="optimum-gen plan",
        usage="%(prog)s MODEL [--card CARD] [--world_size N | --cards N] [flags]",
        description="Work out what a timed `optimum-gen generate`, or a server, needs on Gaudi, from config.json.",
        examples=[
            "optimum-gen plan MODEL --batch_size 64 --max_input_tokens 1024",
            "optimum-gen plan MODEL --server --card gaudi3 --cards 8",
        ],
        common=[
            *("--card", "--world_size", "--cards", "--server", "--batch_size", "--max_input_tokens"),
            *("--max_new_tokens", "--max_length", "--dtype", "--quantize", "--quant_config"),
        ],
    )
    add = parser.add_argument_group("cards and prompts").add_argument
    add("--card", type=str.lower, choices=list(CARDS), default="gaudi2", help="the kind of card (default: gaudi2)")
    add(
        "--world_size",
        type=at_least(1, most=2**16),
        default=1,
        metavar="N",
        help="the cards that the model is split over (default: 1)",
    )
    add(
        "--cards",
        type=at_least(1, most=MOST),
        metavar="N",
        help="recommend how to divide N cards into replicas and tensor-parallel ranks",
    )
    add(
        "--max_input_tokens",
        type=at_least(1),
        default=128,
        metavar="N",
        help="the length of every prompt (default: 128)",
    )
    add("--server", **SWITCH, help="plan `optimum-gen serve`, with its defaults and its warm-up for every length")
    add("--warm_up_scoring", **SWITCH, help="with --server, count the graphs that score prompts too")
    sampling_flags.add_sampling_flags(parser)
    model_flags.add_model_flags(parser, positional=True)
    return parser


def main(argv: list[str] | None = None) -> int:
    parser = build_parser()
    given = parser.parse_args(argv)
    if given.server:
        parser.set_defaults(**serve.DEFAULTS)
    elif given.cards:  # replicas run a job, if not a server
        parser.set_defaults(batch_size=generate.JOB_BATCH_SIZE)
    args = parser.parse_args(argv)
    with console(args):
        if args.warm_up_scoring and not args.server:
            raise InputError("--warm_up_scoring is a server's flag. Add --server.")
        name = model_flags.model_name(args)
        options = serve.read_options(args) if args.server else model_flags.read_options(args)
        if args.cards:
            if args.world_size > 1:
                raise InputError("--cards chooses the ranks that --world_size would fix. Give one of them.")
            if not args.server:
                options = options.for_many_requests()  # a job uses pages, as a server does
        params = sampling_flags.read_params(args, ignore_eos_by_default=True)
        sampling_flags.warn_of_idle(args)
        rows = options.batch_size * max(params.beams, params.num_return_sequences)
        require_integer("--batch_size times the beams or sequences of a prompt", rows, 1, MOST_ROWS)
        if options.task not in (None, "generate"):
            raise InputError(f"A plan is for generating, and does not count --task {options.task}.")
        if options.device not in (None, "hpu"):
            raise InputError(f"A plan is for the Gaudi card that --card names. Drop --device {options.device}.")

        from optimum_gen.loading.assistant import find_assistant
        from optimum_gen.loading.files import ModelFiles, find_architecture
        from optimum_gen.loading.source import Source
        from optimum_gen.planning.plan import Plan
        from optimum_gen.planning.report import describe
        from optimum_gen.planning.split import fits, recommend
        from optimum_gen.startup.plan import plan_run

        files = ModelFiles(name, args.model_revision, args.token, args.trust_remote_code, args.subfolder)
        config = files.read_config()
        family, architecture = find_architecture(config, files.runs_own_code)
        if family is None:
            raise InputError(f"Model type {config.model_type!r} has no family here, so its run cannot be planned.")
        run = {
            "card": CARDS[args.card],
            "server": args.server,
            "scoring": args.warm_up_scoring,
        }
        if options.adapters or options.draft_tokens or files.wrapper_config is not None:
            source = Source(config, files.read_generation_config(config), None, files)
            source.add_unmerged(options)
            source.add_vision(options)
            run["vision"] = source.vision
            run["adapters"] = source.adapters.values()
            run["assistant"] = find_assistant(options, source, args.world_size, args.token)

        def plan_for(ranks: int) -> Plan:
            return plan_run(
                config, family, architecture, options, params, ranks=ranks, prompt_tokens=args.max_input_tokens, **run
            )

        plan, splits = recommend(args.cards, plan_for) if args.cards else (plan_for(args.world_size), [])
        if plan is not None:
            print(f"{name} ({config.model_type}) on {len(plan.footprints)} x {args.card}", *describe(plan), sep="\n")
        if splits:
            print("", *splits, sep="\n")
        if plan is not None and fits(plan):
            typed = parser.values_set_by(argv)  # even a default counts, since it may not be the other command's
            print(f"\n{'Recommended' if args.cards else 'To run it'}:")
            print(f"  {planned_command.command_for(args, typed, len(plan.footprints))}")
    return 0
