"""`optimum-gen generate`. With optimum-habana's defaults, it is also scripts/run_generation.py."""

import argparse
import logging

from optimum_gen.cli import batch_job, model_flags, prompt_flags, replica_flags, sampling_flags, timed_run
from optimum_gen.cli.console import console, public_arguments
from optimum_gen.cli.parsing import Parser
from optimum_gen.errors import InputError

logger = logging.getLogger(__name__)

JOB_BATCH_SIZE = 8
EXAMPLES = (
    'optimum-gen generate MODEL --prompt "Once upon a time"',
    'optimum-gen generate MODEL --prompt "Why is the sky blue?" --use_chat_template',
    "head -20 script.py | optimum-gen generate MODEL --max_new_tokens 200",
    "optimum-gen generate MODEL --prompt_file prompts.txt --output_file out.jsonl",
    "optimum-gen generate MODEL --batch_size 8 --n_iterations 3",
)
COMMON_FLAGS = (
    *("--prompt", "--use_chat_template", "--max_new_tokens", "--do_sample", "--temperature", "--end_strings"),
    *("--json_schema", "--prompt_file", "--output_file", "--resume", "--batch_size", "--n_iterations"),
    *("--device", "--dtype", "--quantize"),
)
SCRIPT_EXAMPLES = (
    "python run_generation.py --model_name_or_path MODEL --use_hpu_graphs --bf16",
    'python run_generation.py --model_name_or_path MODEL --prompt "Once" --stream',
)
SCRIPT_COMMON_FLAGS = (
    *("--model_name_or_path", "--prompt", "--max_new_tokens", "--max_input_tokens", "--batch_size", "--do_sample"),
    *("--bf16", "--use_hpu_graphs", "--torch_compile", "--bucket_size", "--bucket_internal", "--use_flash_attention"),
    *("--warmup", "--n_iterations", "--stream", "--output_dir"),
)


def build_parser(habana_defaults: bool = False) -> Parser:
    if habana_defaults:
        parser = Parser(
            prog="run_generation.py",
            usage="%(prog)s --model_name_or_path MODEL [flags]",
            description="Time text generation, with the flags, defaults and output of optimum-habana's script.",
            examples=SCRIPT_EXAMPLES,
            common=SCRIPT_COMMON_FLAGS,
        )
    else:
        parser = Parser(
            prog="optimum-gen generate",
            usage="%(prog)s MODEL [--prompt TEXT | --prompt_file FILE] [flags]",
            description="Continue a prompt from --prompt or standard input, run a file of prompts, or time a model "
            "with --n_iterations. The text goes to stdout, and one line of figures to stderr.",
            examples=EXAMPLES,
            common=COMMON_FLAGS,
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
        prompt = model_flags.action_of(parser, "prompt")
        prompt.help = "one or more prompts, or - for standard input (default: what is piped in, else built-in ones)"
        batch_size = model_flags.action_of(parser, "batch_size")
        batch_size.default = None
        batch_size.help = f"the most sequences that are decoded together (default: 1; {JOB_BATCH_SIZE} in a batch job)"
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
