"""`optimum-gen eval`: lm-eval's own command line, with `optimum-gen` as its model."""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

from optimum_gen.cli import replica_flags
from optimum_gen.cli.console import SECRETS, console
from optimum_gen.cli.parsing import Parser
from optimum_gen.errors import InputError, first_line
from optimum_gen.extras import install_command
from optimum_gen.files.folders import as_private_as, require_writable
from optimum_gen.keywords.declaring import declared
from optimum_gen.replicas.settings import ReplicaOptions

MODEL = "optimum-gen"
COMMANDS = ("run", "ls", "validate")
MODEL_SETTINGS = ("batch_size", "max_batch_size", "device", "trust_remote_code", *declared(ReplicaOptions))
DESCRIPTION = "Score a model with lm-eval. These are the harness's own flags, and --model is always optimum-gen."
EXAMPLES = (
    "optimum-gen eval --model_args pretrained=MODEL --tasks piqa --limit 100",
    "optimum-gen eval ls tasks",
)
COMMON_FLAGS = (
    *("--model_args", "--tasks", "--limit", "--num_fewshot", "--apply_chat_template", "--batch_size", "--device"),
    *("--output_path", "--log_samples", "--replicas"),
)


def build_parser() -> Parser:
    return _build_parsers()[0]


def build_run_parser() -> Parser:
    """The parser of `eval run`, which is what `eval` alone means."""
    return _build_parsers()[1]


def _build_parsers() -> tuple[Parser, Parser]:
    if importlib.util.find_spec("lm_eval") is None:
        raise InputError(f"optimum-gen eval needs lm-eval. Run `{install_command('eval')}`.")
    from lm_eval._cli import ls, run, validate

    parser = Parser(prog="optimum-gen eval")
    commands = parser.add_subparsers(dest="command")
    for command in (run.Run, ls.List, validate.Validate):
        command.create(commands)
    runner = commands.choices["run"]
    replica_flags.add_replica_flags(runner)
    runner.set_defaults(**dict.fromkeys(declared(ReplicaOptions)))  # so that one not given leaves --model_args alone
    runner.usage = "optimum-gen eval --model_args pretrained=MODEL --tasks TASK [TASK ...] [flags]"
    runner.description, runner.epilog = DESCRIPTION, "`optimum-gen eval ls tasks` lists the tasks."
    runner.examples, runner.common = EXAMPLES, COMMON_FLAGS
    return parser, runner


def main(argv: list[str]) -> int:
    args = build_parser().parse_args(argv if argv and argv[0] in COMMANDS else ["run", *argv])
    with console(args):
        from lm_eval.utils import setup_logging

        setup_logging()
        if args.command == "run":
            _run(args)
        else:
            args.func(args)
    return 0


def _run(args: argparse.Namespace) -> None:
    from lm_eval.utils import simple_parse_args_string

    from optimum_gen.evaluation import OptimumGenLM
    from optimum_gen.evaluation.harness import run_harness

    settings = _settings(args)
    model_args = settings.get("model_args") or {}
    if isinstance(model_args, str):
        model_args = simple_parse_args_string(model_args)
    # The model is made here, since the harness would import torch before the device could set its environment.
    lm = OptimumGenLM(**{name: settings[name] for name in MODEL_SETTINGS if name in settings} | model_args)
    args.model_args = {name: value for name, value in model_args.items() if name not in SECRETS}  # it stores them
    for name in declared(ReplicaOptions):  # the harness takes every flag for a setting of its own
        delattr(args, name)
    # It is passed by name all the same, since the harness records any model object as CUSTOM.
    args.model, args.device, OptimumGenLM.prepared = MODEL, lm.worker.startup.device.name, lm
    try:
        with as_private_as(Path(settings.get("output_path", "."))):  # the harness writes dated files beside it
            run_harness(lm, lambda: args.func(args))
    finally:
        OptimumGenLM.prepared = None
        lm.close()


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    """The flags, over the --config file, checked for what can be known at once."""
    from lm_eval.config.evaluate_config import EvaluatorConfig

    try:
        stored = EvaluatorConfig.load_yaml_config(args.config) if args.config else {}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(first_line(error)) from error
    settings = {name: value for name, value in [*stored.items(), *vars(args).items()] if value is not None}
    if settings.get("model", MODEL) != MODEL:
        raise InputError(f"This command runs the model {MODEL}. Drop --model, or use lm-eval for {settings['model']}.")
    if not settings.get("tasks"):
        raise InputError("Name the tasks with --tasks. `optimum-gen eval ls tasks` lists them.")
    if (folder := settings.get("include_path")) and isinstance(folder, str) and not Path(folder).is_dir():
        raise InputError(f"--include_path {folder} is not a folder.")
    if "output_path" in settings:  # the harness would only warn, at the end
        path = Path(settings["output_path"])
        require_writable(path if path.suffix == ".json" else path / "results.json")
    return settings
