"""`optimum-gen`: picks a command, and turns what goes wrong into one message and an exit status."""

import importlib
import os
import signal
import sys

from optimum_gen.cli.interrupts import insistent_interrupts
from optimum_gen.errors import DeviceMemoryError, GenerationError, InputError

COMMANDS = {
    "generate": "generate text, with the flags of run_generation.py",
    "spawn": "run a script on several cards, with the flags of gaudi_spawn.py",
    "eval": "score a model with lm-eval",
    "serve": "serve a model over HTTP",
    "calibrate": "measure a model for FP8, and report what quantizing costs",
    "plan": "work out memory, graphs and speed ceilings from config.json alone",
    "check": "compare this machine's device with the CPU on tiny models",
}


def usage() -> str:
    rows = [f"  {name:<11}{purpose}" for name, purpose in COMMANDS.items()]
    return "\n".join(["usage: optimum-gen COMMAND [--help] ...", "", "commands:", *rows])


def main(argv: list[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("-h", "--help"):
        print(usage())
        return 0
    if command not in COMMANDS:
        problem = f"unknown command {command!r}" if command else "a command is needed"
        print(f"{usage()}\n\nerror: {problem}", file=sys.stderr)
        return 2
    return run(command, arguments)


def run(module: str, arguments: list[str]) -> int:
    """Run the `main` of a module of this package."""
    try:
        with insistent_interrupts():
            return importlib.import_module(f"optimum_gen.cli.{module}").main(arguments)
    except (InputError, DeviceMemoryError, GenerationError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
