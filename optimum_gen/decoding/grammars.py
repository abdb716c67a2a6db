"""Compiles a request's schema, regex, choices or grammar with llguidance."""

import contextlib
import functools
import itertools
import json
import re
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from llguidance.gbnf_to_lark import gbnf_to_lark

from optimum_gen.errors import InputError, first_line
from optimum_gen.params import SamplingParams
from optimum_gen.text.schemas import enforceable

KEPT = 32  # compiled grammars
MAX_GBNF, MAX_GBNF_RULES = 50_000, 500  # its conversion to Lark takes quadratic time
# llguidance's fuel, which bounds the work for a grammar and for each mask.
LIMITS = LLParserLimits(initial_lexer_fuel=1_000_000, step_lexer_fuel=200_000, verbose_errors=False)
STACK_BYTES = 2**30  # only address space, until it is used
IS_LARK = re.compile(r"(?m)^[ \t]*(%llguidance\b|[?!]?start[ \t]*:)")  # llguidance's test is quadratic in blank lines
# Where only one text can follow, llguidance would allow only the tokenizer's own spelling of it. That may be a banned
# token, or a special one that the grammar then rejects.
NO_FORCING = '%llguidance {"no_forcing": true}\n'
QUOTED = re.compile(r"[ \d]*\||[ ^]*$")
_STACK_SETTING = threading.Lock()


class Grammars:
    """Any thread may compile. llguidance releases the GIL meanwhile, so the engine's thread goes on."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        ends = {*eos_ids, getattr(tokenizer, "eos_token_id", None)}
        self._eos_ids = sorted(token for token in ends if token is not None and 0 <= token < vocab_size)
        self._compiled = functools.lru_cache(KEPT)(self._compile)

    def prepare(self) -> None:
        """Indexing the tokenizer does hold the GIL, so a server does it before it has streams."""
        with contextlib.suppress(InputError):  # each request that needs it will be told
            _ = self._tokens

    def compile(self, params: SamplingParams) -> LLMatcher | None:
        """A matcher at the start of the text. Requests share it, so each advances a copy."""
        if (kind := params.constraint) is None:
            return None
        try:
            return self._compiled(kind, getattr(params, kind), params.reasoning_start, params.reasoning_end)
        except ValueError as error:
            raise InputError(f"{kind} cannot be enforced: {gist(str(error))}") from error

    @functools.cached_property
    def _tokens(self) -> LLTokenizer:
        if not hasattr(self._tokenizer, "backend_tokenizer") or not self._eos_ids:
            raise InputError("that needs a model with a fast tokenizer and an EOS token.")
        from llguidance.hf import from_tokenizer

        size = max(self._vocab_size, 1 + max(self._tokenizer.get_vocab().values()))
        try:
            return from_tokenizer(self._tokenizer, size, self._eos_ids)
        except ValueError as error:
            raise InputError(f"llguidance cannot read this model's tokenizer ({first_line(error)}).") from error

    def _compile(self, kind: str, source: Any, opening: str | None, closing: str | None) -> LLMatcher:
        tokens, answer = self._tokens, _definition(kind, source)
        top = NO_FORCING + (self._reasoning(opening, closing) if closing else "start: @answer")

        def build() -> LLMatcher:
            whole = json.dumps({"grammars": [{"lark_grammar": top}, answer | {"name": "answer"}]})
            matcher = LLMatcher(tokens, whole, log_level=0, limits=LIMITS)
            matcher.compute_bitmask()  # some faults show only now, and each copy inherits this work
            return matcher

        matcher = _on_deep_stack(build)
        if faults := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
            raise InputError(faults[0])
        return matcher

    def _reasoning(self, opening: str | None, closing: str) -> str:
        """Free text, with any special token but EOS, and then the answer."""
        added = self._tokenizer.get_added_vocab()
        special = {text: token for text, token in added.items() if self._tokens.is_special_token(token)}
        for marker in filter(None, (opening, closing)):
            if marker not in special and any(text in marker for text in special):
                raise InputError("reasoning_start and reasoning_end must each be one special token, or hold none.")
        others = ",".join(map(str, sorted(set(special.values()) - {*self._eos_ids, special.get(closing)})))
        free = f"(FREE? <[{others}]>)*" if others else ""
        end = f"(spelled | FREE? <[{special[closing]}]>)" if closing in special else "spelled"
        start = f"<[{special[opening]}]>" if opening in special else json.dumps(opening)
        rules = [
            f"start: ({start} reasoning)? @answer" if opening else "start: reasoning @answer",
            f"reasoning: {free} {end} /\\n{{1,2}}/?",
            f"spelled[lazy]: /(?s:.*)/ {json.dumps(closing)}",
            "FREE: /(?s:.+)/",
        ]
        return "\n".join(rules)


def gist(message: str) -> str:
    """llguidance's message on one line. The grammar that it quotes may be one that we wrote."""
    message = message.replace("NoExtensionBias", "no text can satisfy it").replace("<non-verbose/>", "")
    message = message.replace("Enable 'coerce_one_of' option to approximate oneOf with anyOf", "Use anyOf.")
    message = re.sub(r"at \d+\(\d+\): (?=failed to compile JSON schema)", "", message)
    lines = (line.strip()[:200] for line in message.splitlines() if not QUOTED.match(line))
    return " ".join(itertools.islice(filter(None, lines), 6))


def _definition(kind: str, source: Any) -> dict[str, Any]:
    if kind == "json_schema":
        return {"json_schema": enforceable(json.loads(source))}
    if kind == "regex":
        return json.loads(grammar_from("regex", source))["grammars"][0]
    if kind == "choices":
        return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, source))}
    if IS_LARK.search(source):
        return {"lark_grammar": source}
    if len(source) > MAX_GBNF or source.count("::=") > MAX_GBNF_RULES:
        raise InputError(f"the limits for GBNF are {MAX_GBNF:,} characters and {MAX_GBNF_RULES} rules. Use Lark.")
    try:
        return {"lark_grammar": gbnf_to_lark(source)}
    except Exception as error:  # it raises plain ones
        raise InputError(f"it has no Lark rule `start`, and is not GBNF: {first_line(error)}") from error


def _on_deep_stack(build: Callable[[], LLMatcher]) -> LLMatcher:
    """llguidance follows references by recursion. On a usual stack, a chain of some thousand ends the process."""
    with ThreadPoolExecutor(1, "grammar") as pool:
        with _STACK_SETTING:
            usual = threading.stack_size(STACK_BYTES)
            try:
                built = pool.submit(build)
            finally:
                threading.stack_size(usual)
        return built.result()
