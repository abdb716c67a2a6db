"""`optimum-gen generate`. With optimum-habana's defaults, it is also scripts/run_generation.py."""

import argparse
import logging

from optimum_gen.cli import batch_job, model_flags, prompt_flags, replica_flags, sampling_flags, timed_run
from optimum_gen.cli.console import console, public_arguments
from optimum_gen.cli.parsing import Parser
from optimum_gen.errors import InputError

logger = logging.getLogger(__name__)

JOB_BATCH_SIZE = 8


def build_parser(habana_defaults: bool = False) -> argparse.ArgumentParser:
    parser = Parser(
        usage="%(prog)s --model_name_or_path MODEL [flags]",
        description="Generate text and report its speed. Takes the flags of optimum-habana's run_generation.py.",
    )
    prompt_flags.add_prompt_flags(parser)
    sampling_flags.add_sampling_flags(parser)
    parser.add_argument("--adapter", metavar="NAME", help="generate with this one of --lora_modules")
    timed_run.add_run_flags(parser)
    batch_job.add_job_flags(parser)
    replica_flags.add_replica_flags(parser)
    model_flags.add_model_flags(parser, positional=True)
    if habana_defaults:
        model_flags.use_habana_defaults(parser)
        sampling_flags.use_habana_defaults(parser)
    else:
        batch_size = model_flags.action_of(parser, "batch_size")
        batch_size.default = None
        batch_size.help = f"rows that are decoded together (default: 1; {JOB_BATCH_SIZE} for a file or a dataset)"
    return parser


def _default_batch_size(args: argparse.Namespace) -> int:
    """Only a pool of pages holds a larger batch in the same memory, and a partial run counts its rows in batches."""
    uses_pages = not (args.bucket_internal or args.reuse_cache)
    return JOB_BATCH_SIZE if batch_job.is_requested(args) and uses_pages and not args.run_partial_dataset else 1


def main(argv: list[str] | None = None, habana_defaults: bool = False) -> int:
    args = build_parser(habana_defaults).parse_args(argv)
    with console(args):
        args.batch_size = args.batch_size or _default_batch_size(args)
        may_patch = not args.verify  # optimum-habana would patch the reference too
        options = model_flags.read_options(args, allow_optimum_habana=may_patch, habana_defaults=habana_defaults)
        logger.log(logging.INFO if args.verbose else logging.DEBUG, "Args: %s", public_arguments(args))
        if args.verify and args.adapter is not None:
            raise InputError("--verify compares with the base model. Give the adapter to --peft_model to verify it.")
        if options.adapters and args.adapter is None and args.prompt_file is None:
            logger.warning("No effect here, for lack of --adapter: --lora_modules")
        if args.truncation_side == "left" and args.max_input_tokens <= 0:
            logger.warning("No effect here, for lack of --max_input_tokens: --truncation_side")
        if options.draft_tokens and (args.num_beams or 1) > 1:
            flag = "use_mtp" if args.use_mtp else "assistant_model" if args.assistant_model else None
            logger.warning("No effect here, for lack of a run without beams: --%s", flag or "prompt_lookup_num_tokens")
        is_job = batch_job.is_requested(args)
        if replica_flags.read_replica_options(args).replicas and not is_job:
            raise InputError("--replicas needs --prompt_file or --dataset_name. A timed run measures one copy.")
        return (batch_job if is_job else timed_run).run(args, options)
