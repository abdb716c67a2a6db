"""The program that compiles grammars on trial, under limits of CPU time and memory that end it. See `trials.py`.

It reads one JSON request a line, and answers each with a JSON string: llguidance's error, or an empty one.
It is run by its path and imports nothing of the package, so that it starts at once.
"""

import functools
import json
import os
import resource
import signal
import sys
import threading
from types import SimpleNamespace
from typing import Any


@functools.lru_cache(maxsize=1)
def small_tokenizer(size: int, special: tuple[str, ...]) -> Any:
    """One token for each byte, with as many ids as the model has, and its special tokens, which a grammar may name."""
    from llguidance import LLTokenizer, TokenizerWrapper

    class Bytes(SimpleNamespace):
        def __call__(self, text: str | bytes) -> list[int]:
            return list(text.encode() if isinstance(text, str) else text)

    tokens = [bytes([byte]) for byte in range(256)] + [name.encode() for name in ("<end of trial>", *special)]
    special_ids = list(range(256, len(tokens)))
    tokens += [b""] * (size - len(tokens))
    described = Bytes(tokens=tokens, eos_token_id=256, bos_token_id=None, special_token_ids=special_ids)
    return LLTokenizer(TokenizerWrapper(described), slices=[])


def serve() -> None:
    from llguidance import LLMatcher, LLParserLimits

    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        tokenizer = small_tokenizer(request["vocab_size"], tuple(request["special_tokens"]))
        signal.setitimer(signal.ITIMER_PROF, request["seconds"])
        matcher = LLMatcher(tokenizer, request["grammar"], log_level=0, limits=LLParserLimits(**request["limits"]))
        error = matcher.get_error()
        matcher.compute_bitmask()
        del matcher
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(error), flush=True)


def lower_limit(kind: int, most: int) -> None:
    present, _ = resource.getrlimit(kind)
    if present == resource.RLIM_INFINITY or most < present:
        resource.setrlimit(kind, (most, most))


def main() -> None:
    settings = json.loads(sys.argv[1])
    sys.path[:] = settings["path"]
    lower_limit(resource.RLIMIT_AS, settings["memory_bytes"] + settings["stack_bytes"])
    lower_limit(resource.RLIMIT_CORE, 0)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    os.nice(5)  # the engine goes first
    threading.stack_size(settings["stack_bytes"])
    threading.Thread(target=serve).start()


if __name__ == "__main__":
    main()
