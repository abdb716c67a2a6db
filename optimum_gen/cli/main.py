"""`optimum-gen`: picks a command, and turns what goes wrong into one message and an exit status."""

import contextlib
import difflib
import errno
import importlib
import itertools
import os
import signal
import sys

from optimum_gen import __version__
from optimum_gen.cli.commands import COMMANDS
from optimum_gen.cli.interrupts import insistent_interrupts
from optimum_gen.engine.collector import collecting_seldom
from optimum_gen.errors import DeviceMemoryError, GenerationError, InputError

EXAMPLES = (
    "optimum-gen chat HuggingFaceTB/SmolLM2-135M-Instruct",
    'optimum-gen generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Once upon"',
    "optimum-gen serve HuggingFaceTB/SmolLM2-135M-Instruct",
)


def usage() -> str:
    lines = ["usage: optimum-gen COMMAND [flags]", "", "Run Hugging Face language models on Intel Gaudi or a CPU."]
    lines += ["", "commands:", *(f"  {name:<11}{purpose}" for name, purpose in COMMANDS.items())]
    lines += ["", "examples:", *(f"  {example}" for example in EXAMPLES)]
    lines += ["", "`optimum-gen COMMAND --help` explains a command. --version prints the version."]
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> int:
    given = sys.argv[1:] if argv is None else argv
    # Launchers put this flag before the user's arguments. They set LOCAL_RANK too.
    own = itertools.dropwhile(lambda argument: argument.startswith(("--local_rank=", "--local-rank=")), given)
    command, *arguments = list(own) or [""]
    if command == "help" and arguments:
        command, arguments = arguments[0], ["--help"]
    if command in ("help", "-h", "--help", "--help_all", "--help-all"):
        return _end(0, out=f"{usage()}\n")
    if command in ("-V", "--version"):
        return _end(0, out=f"optimum-gen {__version__}\n")
    if command not in COMMANDS:
        problem = f"unknown command {command!r}" if command else "a command is needed"
        guesses = "".join(f". Did you mean {near}?" for near in difflib.get_close_matches(command, COMMANDS, n=1))
        return _end(2, f"{usage()}\n\nerror: {problem}{guesses}\n")
    return run(command, arguments)


def run(module: str, arguments: list[str]) -> int:
    """Run the `main` of a module of this package."""
    try:
        with insistent_interrupts(), collecting_seldom():
            try:
                status: int = importlib.import_module(f"optimum_gen.cli.{module}").main(arguments)
            except SystemExit:  # after --help
                print(end="", flush=True)
                raise
            print(end="", flush=True)  # what is still buffered may not fit
            return status
    except (InputError, DeviceMemoryError, GenerationError) as error:
        return _end(2 if isinstance(error, InputError) else 1, f"error: {error}\n")
    except MemoryError:
        return _end(1, "error: This machine ran out of memory.\n")
    except KeyboardInterrupt:
        return _end(128 + signal.SIGINT, "\nInterrupted.\n")
    except BrokenPipeError:  # the reader, such as `head`, has left
        return _end(128 + signal.SIGPIPE)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        return _end(2, f"error: Cannot write {error.filename or 'the output'}: {error.strerror}.\n")


def _end(status: int, message: str = "", out: str = "") -> int:
    """Write the last words to stderr and stdout, either of which may be closed or full."""
    for stream, text in ((sys.stdout, out), (sys.stderr, message)):
        try:
            print(text, end="", file=stream, flush=True)
        except OSError:  # Python would fail again when it flushes at exit
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
    return status
