"""scripts/run_lm_eval.py: the flags and the output file of optimum-habana's script of that name."""

import argparse
import contextlib
import json
import logging
import time
from pathlib import Path
from typing import Any

from optimum_gen.cli import (
    batch_job,
    idle_flags,
    model_flags,
    prompt_flags,
    replica_flags,
    report,
    sampling_flags,
    timed_run,
)
from optimum_gen.cli.console import console, public_arguments
from optimum_gen.cli.parsing import SWITCH, Parser, at_least
from optimum_gen.errors import InputError, first_line
from optimum_gen.files.folders import require_writable, write_atomically
from optimum_gen.files.text import read_text

logger = logging.getLogger(__name__)

DEFAULT_TASKS = ["hellaswag", "lambada_openai", "piqa", "winogrande"]
GENERATION_FLAGS = (
    prompt_flags.add_prompt_flags,
    sampling_flags.add_sampling_flags,
    timed_run.add_run_flags,
    batch_job.add_dataset_flags,
)


def build_parser() -> Parser:
    parser = Parser(
        prog="run_lm_eval.py",
        usage="%(prog)s --model_name_or_path MODEL --output_file FILE [flags]",
        description="Score a model with lm-eval. Takes the flags of optimum-habana's run_lm_eval.py.",
        examples=["python run_lm_eval.py --model_name_or_path MODEL --tasks piqa -o piqa.json"],
        common=[
            *("--model_name_or_path", "--output_file", "--tasks", "--limit", "--num_fewshot", "--apply_chat_template"),
            *("--batch_size", "--bf16", "--use_hpu_graphs"),
        ],
        epilog="The other flags of run_generation.py are accepted, with a notice that they have no effect here.",
    )
    add = parser.add_argument_group("evaluation").add_argument
    add("--output_file", "-o", required=True, metavar="FILE", help="write the results here, as JSON (required)")
    add(
        "--tasks",
        nargs="+",
        default=DEFAULT_TASKS,
        metavar="TASK",
        help=f"the tasks to run (default: {' '.join(DEFAULT_TASKS)})",
    )
    add("--include_path", metavar="DIR", help="a folder of further task files")
    add("--metadata", type=_json_object, metavar="JSON", help="for the tasks; its max_length limits the context")
    add("--show_config", **SWITCH, help="print the results as JSON too")
    add("--buckets", type=at_least(1), nargs="+", metavar="N", help="no effect: shapes are chosen for you")
    _add_harness_flags(parser)
    replica_flags.add_replica_flags(parser)
    model_flags.add_model_flags(parser)
    model_flags.use_habana_defaults(parser)
    parser.set_defaults(ignore_generation_config="num_beams")  # there, only a task asks for beams
    for action in idle_flags.added(parser, *GENERATION_FLAGS):  # parsed, so that optimum-habana's command lines run
        action.help = argparse.SUPPRESS
    return parser


def _add_harness_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("passed on to the harness").add_argument
    add("--limit", "-L", "--limit_iters", type=float, help="documents of each task, or below 1 a fraction of them")
    add("--samples", "-E", type=_samples, metavar="JSON", help="each task's document indices, as text or a file")
    add("--num_fewshot", "-f", type=at_least(0), help="examples in each context (default: the task's)")
    add("--fewshot_as_multiturn", **SWITCH, help="make each example a turn of the chat")
    add("--apply_chat_template", nargs="?", const=True, default=False, metavar="NAME", help="put prompts in a chat")
    add("--system_instruction", metavar="TEXT", help="put this before each prompt")
    add("--gen_kwargs", type=_json_or_pairs, metavar="JSON", help="generation settings, as JSON or k=v,...")
    add("--log_samples", **SWITCH, help="keep each document and response in the results")
    add("--confirm_run_unsafe_code", **SWITCH, help="allow tasks that run the model's code")


def main(argv: list[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    with console(args):
        options = model_flags.read_options(args, habana_defaults=True).for_many_requests()
        _check_flags(args)
        from optimum_gen.evaluation import OptimumGenLM
        from optimum_gen.evaluation.harness import run_harness

        max_length = (args.metadata or {}).get("max_length")
        # Like optimum-habana's script, it cuts a context that is too long.
        lm = OptimumGenLM(replica_flags.start(args, options), max_length=max_length, cut_contexts=True)
        with contextlib.closing(lm):
            run_harness(lm, lambda: _evaluate(args, lm))
    return 0


def _check_flags(args: argparse.Namespace) -> None:
    if args.limit is not None and not 0 < args.limit < float("inf"):
        raise InputError(f"--limit must be above 0; got {args.limit}.")
    if args.limit is not None and args.samples is not None:
        raise InputError("Give --limit or --samples, not both.")
    if args.fewshot_as_multiturn and not args.apply_chat_template:
        raise InputError("--fewshot_as_multiturn needs --apply_chat_template.")
    if args.include_path is not None and not Path(args.include_path).is_dir():
        raise InputError(f"--include_path {args.include_path} is not a folder.")
    if not _is_stream(output := Path(args.output_file)):
        require_writable(output)
    if args.buckets:
        logger.warning("--buckets has no effect: shapes are chosen for you, and contexts are not cut to them.")
    flags = idle_flags.given(args, *GENERATION_FLAGS)
    if idle := [flag for flag in flags if flag != "--seed"]:
        logger.warning("No effect in an evaluation, where the tasks and --gen_kwargs decide: %s", " ".join(idle))


def _evaluate(args: argparse.Namespace, lm: Any) -> None:
    from lm_eval import simple_evaluate, utils
    from lm_eval.config.evaluate_config import EvaluatorConfig

    utils.setup_logging()
    started = time.perf_counter()
    selection = EvaluatorConfig(tasks=args.tasks, include_path=args.include_path)
    # Tasks that build their prompts to a length look for the tokenizer under `pretrained`.
    task_manager = selection.process_tasks({"pretrained": args.model_name_or_path} | (args.metadata or {}))
    if args.apply_chat_template:
        lm.chat_template(args.apply_chat_template)
    results = simple_evaluate(
        model=lm,
        tasks=selection.tasks,
        task_manager=task_manager,
        batch_size=args.batch_size,
        device=lm.worker.startup.device.name,
        torch_random_seed=args.seed,
        **{each.dest: getattr(args, each.dest) for each in idle_flags.added(Parser(), _add_harness_flags)},
    )
    results |= {"args": public_arguments(args), "duration": time.perf_counter() - started}
    text = report.to_json(results, indent=2, default=utils.handle_non_serializable)
    output = Path(args.output_file)  # it is written before printing, which a closed pipe would cut short
    if _is_stream(output):
        output.write_text(text + "\n", encoding="utf-8")
    else:
        write_atomically(output, text + "\n")
    print(utils.make_table(results))
    if "groups" in results:
        print(utils.make_table(results, "groups"))
    print(*report.memory_lines(lm.worker.generator), sep="\n")
    if args.show_config:
        print(text)


def _is_stream(path: Path) -> bool:
    """Such as /dev/null, which a rename by root would replace with a plain file."""
    return path.is_char_device() or path.is_fifo()


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"this is not valid JSON ({first_line(error)})") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"expected a JSON object, got {text!r:.40}")
    return value


def _json_or_pairs(text: str) -> dict[str, Any] | str:
    """The harness splits pairs itself."""
    return _json_object(text) if "=" not in text or text.lstrip().startswith("{") else text


def _samples(text: str) -> dict[str, Any]:
    try:
        samples = _json_object(text if text.lstrip().startswith("{") else read_text(text))
    except InputError as error:  # argparse would drop its message
        raise argparse.ArgumentTypeError(str(error)) from error
    if not all(isinstance(each, list) and all(isinstance(i, int) for i in each) for each in samples.values()):
        raise argparse.ArgumentTypeError('expected lists of indices, such as {"piqa": [0, 3]}')
    return samples
