"""The commands of `optimum-gen`, and the parser of each. Building a parser does not import torch."""

import importlib

from optimum_gen.cli.parsing import Parser

COMMANDS = {
    "chat": "chat with a model in the terminal",
    "generate": "continue a prompt, run a file of prompts, or time a model",
    "serve": "serve a model over HTTP, with OpenAI's and Anthropic's APIs",
    "eval": "score a model with lm-eval",
    "quantize": "save a model in int8 or int4, and report the loss of accuracy",
    "calibrate": "measure a model for FP8, and report the loss of accuracy",
    "plan": "estimate a Gaudi run's memory and speed from config.json alone",
    "check": "test this machine's device against the CPU, on tiny models",
    "spawn": "run a command or a script on several cards",
}
# The scripts whose flags or defaults differ from a command's, and the module of each.
SCRIPTS = {"run_generation.py": "run_generation", "run_lm_eval.py": "run_lm_eval"}


def parser_of(name: str) -> Parser:
    """The parser whose flags `--help_all` lists, for a name in `COMMANDS` or `SCRIPTS`."""
    module = importlib.import_module(f"optimum_gen.cli.{SCRIPTS.get(name, name)}")
    parser: Parser = module.build_run_parser() if name == "eval" else module.build_parser()
    return parser
