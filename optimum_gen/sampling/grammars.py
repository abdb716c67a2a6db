"""Compiles a request's schema, regex, choices or grammar with llguidance."""

import contextlib
import functools
import itertools
import json
import re
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from llguidance.gbnf_to_lark import gbnf_to_lark

from optimum_gen.errors import InputError, first_line
from optimum_gen.params import SamplingParams
from optimum_gen.sampling.escapes import TokenBytes
from optimum_gen.sampling.trials import POLL_SECONDS, TRIALS, require_caller
from optimum_gen.sampling.vocabulary import index_tokenizer
from optimum_gen.text.call_grammar import OR_ELSE, TOOL_GRAMMAR, blame_tool
from optimum_gen.text.lark_schemas import with_enforceable_schemas
from optimum_gen.text.schemas import enforceable

KEPT = 32  # compiled grammars
MAX_GBNF, MAX_GBNF_RULES = 50_000, 500  # its conversion to Lark takes quadratic time
# llguidance's bounds on the work for a grammar and for each mask.
LIMITS: dict[str, Any] = {
    "initial_lexer_fuel": 1_000_000,
    "step_lexer_fuel": 200_000,
    "max_items_in_row": 2_000,
    "step_max_items": 50_000,
    "verbose_errors": False,
}
# Each optional property that may come next takes a few items of the parser's row.
JSON_LIMITS = LIMITS | {"max_items_in_row": 20_000, "step_max_items": 250_000}
IS_LARK = re.compile(r"(?m)^[ \t]*(%llguidance\b|[?!]?start[ \t]*:)")  # llguidance's test is quadratic in blank lines
# Where only one text can follow, llguidance would allow only the tokenizer's own spelling of it. That may be a banned
# token, or a special one that the grammar then rejects.
NO_FORCING = '%llguidance {"no_forcing": true}\n'
QUOTED = re.compile(r"[ \d]*\||[ ^]*$")

Key = tuple[str, Any, str | None, str | None]  # the kind of constraint, its source, and the markers of reasoning


@dataclass(eq=False)
class Grammar:
    """A compiled constraint. Requests share it, and each follows its own text with a `Constraint`."""

    matcher: LLMatcher  # at the start of the text
    token_bytes: TokenBytes | None  # for JSON, whose escapes must be decoded
    is_spent: bool = False  # copies of a matcher share its lexer, which stays broken once it has reached a limit

    def deep_copy(self) -> LLMatcher:
        """A matcher of one's own, at the start of the text."""
        return self.matcher.deep_copy()


class Grammars:
    """Any thread may compile. llguidance releases the GIL meanwhile, so the engine's thread goes on."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        ends = {*eos_ids, getattr(tokenizer, "eos_token_id", None)}
        self._eos_ids = sorted(token for token in ends if token is not None and 0 <= token < vocab_size)
        self._kept = OrderedDict[Key, Grammar | str]()  # a text says why it was refused
        self._compiling: set[Key] = set()
        self._changed = threading.Condition()

    def prepare(self) -> None:
        """Indexing the tokenizer does hold the GIL, so a server does it before it has streams."""
        with contextlib.suppress(InputError):  # each request that needs it will be told
            _ = self._token_bytes

    def compile(self, params: SamplingParams) -> Grammar | None:
        """The request's constraint, if it has one. Raises InputError if it cannot be enforced."""
        if (kind := params.constraint) is None:
            return None
        key = (kind, getattr(params, kind), params.reasoning_start, params.reasoning_end)
        with self._turn(key):
            outcome = self._kept.get(key)
            if outcome is None or (isinstance(outcome, Grammar) and outcome.is_spent):
                try:
                    outcome = self._compile(*key)
                except ValueError as error:
                    outcome = gist(str(error))
            self._keep(key, outcome)
        if isinstance(outcome, str):
            raise InputError(f"{kind} cannot be enforced: {outcome}")
        return outcome

    @contextlib.contextmanager
    def _turn(self, key: Key) -> Iterator[None]:
        """Requests with the same constraint wait for the first, so that it is compiled once."""
        with self._changed:
            while key in self._compiling:
                require_caller()
                self._changed.wait(POLL_SECONDS)
            self._compiling.add(key)
        try:
            yield
        finally:
            with self._changed:
                self._compiling.remove(key)
                self._changed.notify_all()

    def _keep(self, key: Key, outcome: Grammar | str) -> None:
        with self._changed:
            self._kept[key] = outcome
            self._kept.move_to_end(key)
            if len(self._kept) > KEPT:
                self._kept.popitem(last=False)

    @functools.cached_property
    def _tokens(self) -> LLTokenizer:
        if self._tokenizer is None or not self._eos_ids:
            raise InputError("that needs a model with a tokenizer and an EOS token.")
        TRIALS.prepare()  # its worker starts while the tokenizer is indexed
        try:
            return index_tokenizer(self._tokenizer, self._vocab_size, self._eos_ids)
        except ValueError as error:
            raise InputError(f"llguidance cannot read this model's tokenizer ({first_line(error)}).") from error

    @functools.cached_property
    def _token_bytes(self) -> TokenBytes:
        return TokenBytes(self._tokens)

    @functools.cached_property
    def _special_tokens(self) -> dict[str, int]:
        tokens = self._tokens
        added = self._tokenizer.get_added_vocab()
        return {text: token for text, token in added.items() if tokens.is_special_token(token)}

    def _compile(self, kind: str, source: Any, opening: str | None, closing: str | None) -> Grammar:
        if kind != "grammar" or not source.startswith(TOOL_GRAMMAR):
            return self._compile_one(kind, source, opening, closing)
        *preferred, last = source.split("\n" + OR_ELSE, 1)
        for each in preferred:
            with contextlib.suppress(ValueError):
                return self._compile_one(kind, each, opening, closing)
        try:
            return self._compile_one(kind, last, opening, closing)
        except ValueError as error:
            raise InputError(blame_tool(last, str(error))) from error

    def _compile_one(self, kind: str, source: Any, opening: str | None, closing: str | None) -> Grammar:
        tokens, answer = self._tokens, _definition(kind, source)
        top = NO_FORCING + (self._reasoning(opening, closing) if closing else "start: @answer")
        whole = json.dumps({"grammars": [{"lark_grammar": top}, answer | {"name": "answer"}]})
        is_json = kind == "json_schema" or (kind == "grammar" and source.startswith(TOOL_GRAMMAR))
        limits = JSON_LIMITS if is_json else LIMITS

        def build() -> LLMatcher:
            matcher = LLMatcher(tokens, whole, log_level=0, limits=LLParserLimits(**limits))
            matcher.compute_bitmask()  # some faults show only now, and each copy inherits this work
            return matcher

        vocabulary = {"vocab_size": tokens.vocab_size, "special_tokens": list(self._special_tokens)}
        matcher = TRIALS.run({"grammar": whole, "limits": limits, **vocabulary}, build)
        if faults := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
            raise InputError(faults[0])
        return Grammar(matcher, self._token_bytes if is_json else None)

    def _reasoning(self, opening: str | None, closing: str) -> str:
        """Free text, with any special token but EOS, and then the answer."""
        special = self._special_tokens
        any_special = re.compile(
            "(" + ("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)") + ")"
        )

        def parts(marker: str) -> list[str]:
            return [part for part in any_special.split(marker) if part]

        def written(pieces: list[str]) -> str:
            return " ".join(f"<[{special[each]}]>" if each in special else json.dumps(each) for each in pieces)

        first, *rest = parts(closing)  # the first part ends the free text, and the others must follow it
        others = ",".join(map(str, sorted(set(special.values()) - {*self._eos_ids, special.get(first)})))
        free = f"(FREE? <[{others}]>)*" if others else ""
        end = f"(spelled | FREE? <[{special[first]}]>)" if first in special else "spelled"
        end += f" {written(rest)}"
        start = written(parts(opening or ""))
        rules = [
            f"start: ({start} reasoning)? @answer" if opening else "start: reasoning @answer",
            f"reasoning: {free} {end} /\\n{{1,2}}/?",
            f"spelled[lazy]: /(?s:.*)/ {json.dumps(first)}",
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
        is_ours = source.startswith(TOOL_GRAMMAR)  # its schemas were repaired as it was written
        return {"lark_grammar": source if is_ours else with_enforceable_schemas(source)}
    if len(source) > MAX_GBNF or source.count("::=") > MAX_GBNF_RULES:
        raise InputError(f"the limits for GBNF are {MAX_GBNF:,} characters and {MAX_GBNF_RULES} rules. Use Lark.")
    try:
        return {"lark_grammar": gbnf_to_lark(source)}
    except Exception as error:  # it raises plain ones
        raise InputError(f"it has no Lark rule `start`, and is not GBNF: {first_line(error)}") from error
