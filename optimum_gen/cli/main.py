"""`optimum-gen`: picks a command, and turns what goes wrong into one message and an exit status."""

import contextlib
import errno
import importlib
import itertools
import os
import signal
import sys

from optimum_gen.cli.interrupts import insistent_interrupts
from optimum_gen.engine.collector import collecting_seldom
from optimum_gen.errors import DeviceMemoryError, GenerationError, InputError

COMMANDS = {
    "generate": "generate text, with the flags of run_generation.py",
    "spawn": "run a script on several cards, with the flags of gaudi_spawn.py",
    "eval": "score a model with lm-eval",
    "serve": "serve a model over HTTP",
    "calibrate": "measure a model for FP8, and report what quantizing costs",
    "quantize": "save a model in int8 or int4, and report what that costs",
    "plan": "work out memory, graphs and speed ceilings from config.json alone",
    "check": "compare this machine's device with the CPU on tiny models",
}


def usage() -> str:
    rows = [f"  {name:<11}{purpose}" for name, purpose in COMMANDS.items()]
    return "\n".join(["usage: optimum-gen COMMAND [--help] ...", "", "commands:", *rows])


def main(argv: list[str] | None = None) -> int:
    given = sys.argv[1:] if argv is None else argv
    # Launchers put this flag before the user's arguments. They set LOCAL_RANK too.
    own = itertools.dropwhile(lambda argument: argument.startswith(("--local_rank=", "--local-rank=")), given)
    command, *arguments = list(own) or [""]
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
        with insistent_interrupts(), collecting_seldom():
            status: int = importlib.import_module(f"optimum_gen.cli.{module}").main(arguments)
            print(end="", flush=True)  # what is still buffered may not fit
            return status
    except (InputError, DeviceMemoryError, GenerationError) as error:
        return _end(f"error: {error}\n", 2 if isinstance(error, InputError) else 1)
    except MemoryError:
        return _end("error: This machine ran out of memory.\n", 1)
    except KeyboardInterrupt:
        return _end("\nInterrupted.\n", 128 + signal.SIGINT)
    except BrokenPipeError:  # the reader, such as `head`, has left
        return _end("", 128 + signal.SIGPIPE)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        return _end(f"error: Cannot write {error.filename or 'the output'}: {error.strerror}.\n", 2)


def _end(message: str, status: int) -> int:
    for stream, text in ((sys.stdout, ""), (sys.stderr, message)):
        try:
            print(text, end="", file=stream, flush=True)
        except OSError:  # Python would fail again when it flushes at exit
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
    return status
