"""The grammar, in llguidance's Lark, that holds a model to tool calls in its own format."""

import json
import re
from collections.abc import Mapping
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.keywords.values import MAX_CONSTRAINT
from optimum_gen.text.formats import PLACEHOLDER, CallFormat, Pairs, atoms, tokens_in
from optimum_gen.text.patterns import PatternRewriter
from optimum_gen.text.schema_view import SchemaView, keywords, properties
from optimum_gen.text.schemas import enforceable, relaxed, standalone
from optimum_gen.text.tools import Json, Tools

TOOL_GRAMMAR = "// Tool calls\n"  # opens a grammar that is only JSON and free text
OR_ELSE = "// Or else\n"  # opens the grammar to use if the one before it does not compile
TOOL_COMMENT = "// the tool "
ANY_TEXT = "/(?s:.*)/"
SPACE, SPACE_RULE = "GAP?", r"GAP: /[ \n]{1,12}/"
JSON_PAIRS = Pairs('"$key": $value', ", ", '"')
NO_ARGUMENTS = {"additionalProperties": False}
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
MAX_TRACKED = 64  # keys, which are the bits of a rule's parameter
MAX_PAIRS = 3_000  # distinct ones in a grammar, since llguidance numbers its symbols with 16 bits
MAX_DEPTH = 4  # of objects that are spelled out as rules. Deeper ones are left to llguidance


def call_grammar(form: CallFormat, tools: Tools, answer: Json | None, added: Mapping[str, int]) -> str:
    """Unless a call is required, the model may give text or, with a schema, that `answer`.

    A tool that is not strict must not fail a request, so a second grammar leaves the arguments of those free.
    """
    free = _GrammarWriter(form, tools, added, guides=False).write(answer)
    if not tools.required or all(function.get("strict") for function in tools.callable.values()):
        return free
    try:
        both = _GrammarWriter(form, tools, added, guides=True).write(answer) + OR_ELSE + free
    except InputError:
        return free
    return both if len(both) <= MAX_CONSTRAINT else free


def blame_tool(grammar: str, message: str) -> str:
    """llguidance's message, with the tool whose schema stands on the line that it names."""
    found = re.search(r"at (\d+)\(\d+\): ", message)
    before = grammar.split("\n")[: int(found[1]) - 1] if found else []
    if not before or not before[-1].startswith(TOOL_COMMENT):
        return message
    return f"{before[-1].removeprefix('// ')}: {message}"


class _GrammarWriter:
    def __init__(self, form: CallFormat, tools: Tools, added: Mapping[str, int], guides: bool) -> None:
        """With `guides`, a tool that is not strict is held to as much of its schema as can be enforced."""
        self._form, self._tools, self._guides = form, tools, guides
        self._tokens = {token: added[token] for token in tokens_in([*form.call_markup(), *form.text], added)}
        self._token = re.compile("(" + ("|".join(map(re.escape, self._tokens)) or "(?!)") + ")")
        self._patterns = PatternRewriter()
        self._names: dict[str, str] = {}  # of the rules, by their text
        self._lines = [SPACE_RULE]
        self._pairs: set[str] = set()
        self._values: dict[tuple[Any, ...], str] = {}
        self._comment, self._is_strict = "", True  # of the tool whose rules are being written
        self._schemas = {name: self._schema(function) for name, function in tools.callable.items()}

    def write(self, answer: Json | None) -> str:
        opener, closer = (f"({self._literal(text)})?" if text else "" for text in self._form.text)
        if not self._tools.required and answer is None:
            starts = self._text_or_calls(opener, closer)
        else:
            starts = [self._calls(self._form)] if self._tools.callable else []
            if answer is not None and not self._tools.required:
                self._comment = ""
                starts.append(f"{opener} {self._json(answer)} {closer}")
        return TOOL_GRAMMAR + "".join(f"{line}\n" for line in ["start: " + " | ".join(starts), *self._lines])

    def _schema(self, function: Json) -> Json:
        schema = {**(function.get("parameters") or NO_ARGUMENTS), "type": "object"}
        if function.get("strict"):
            return schema
        return relaxed(schema) if self._guides else {"type": "object"}

    def _text_or_calls(self, opener: str, closer: str) -> list[str]:
        """Text is free, but whatever the parser would take for the start of a call must go on as a valid one."""
        bare = [each for each in self._form.spellings if each.is_bare]
        marked = [each for each in self._form.spellings if not each.is_bare]
        text = self._free_text([each.trigger for each in marked], [self._bare_start(each) for each in bare])
        starts = [f"{opener} {text}? {closer}"]
        starts += [f"{self._up_to(text, each.trigger)} {self._calls(each, behind_trigger=True)}" for each in marked]
        return starts + [self._calls(each, in_one_piece=True) for each in bare]

    def _bare_start(self, spelling: CallFormat) -> str:
        names = "(" + " | ".join(map(_quoted, self._tools.callable)) + ")"
        head = atoms(spelling.start + spelling.call.replace("$object", "{$arguments").partition("$arguments")[0])
        return " ".join(r"/\s*/ " + (names if atom == "$name" else _quoted(atom)) for atom in head)

    def _free_text(self, markers: list[str], beginnings: list[str]) -> str:
        """A terminal for text that spells no token of these markers, and has none of these beginnings."""
        tokens = sorted({found[0] for marker in markers if (found := self._token.search(marker))})
        banned = [f"{ANY_TEXT} {_quoted(token)}" for token in tokens] + beginnings
        return self._rule(ANY_TEXT + "".join(f" & ~({each} {ANY_TEXT})" for each in banned), "TEXT")

    def _up_to(self, text: str, marker: str) -> str:
        """Free text, and then the marker. The lexer is greedy, so a marker's plain start must be part of the text."""
        plain, *rest = self._token.split(marker, maxsplit=1)
        if not rest:
            return self._rule(f"{text} {_quoted(marker)}", options="[lazy]")
        lead = self._rule(f"{text} {_quoted(plain)}", "TEXT") if plain else f"{text}?"
        return f"{lead} {self._literal(''.join(rest))}"

    def _calls(self, spelling: CallFormat, behind_trigger: bool = False, in_one_piece: bool = False) -> str:
        first = spelling.start + spelling.whole_call
        calls = self._call(spelling, first.removeprefix(spelling.trigger) if behind_trigger else first, in_one_piece)
        if self._tools.parallel and not spelling.single:
            calls += f" ({self._literal(spelling.separator)} {self._call(spelling, spelling.whole_call)})*"
        return f"{calls} {self._literal(spelling.end)}"

    def _call(self, spelling: CallFormat, pattern: str, in_one_piece: bool = False) -> str:
        """`in_one_piece` makes one lexeme of all before the arguments, so that it can compete with free text."""
        head, _, tail = pattern.partition("$arguments")
        before, _, after = head.partition("$name")
        is_object = "$object" in spelling.call
        if is_object:  # the quotes are part of the name's lexeme, as they are in JSON
            before, after = before[:-1], after[1:]
        each = []
        for name, schema in self._schemas.items():
            self._comment = TOOL_COMMENT + _quoted(name)
            self._is_strict = bool(self._tools.callable[name].get("strict"))
            try:
                arguments = self._arguments(schema, spelling.pairs)
            except InputError as error:
                raise InputError(f"the tool {_quoted(name)}: {error}") from error
            written = _quoted(name) if is_object else name
            lead = _quoted(before + written + after) if in_one_piece else f"{_quoted(written)} {self._literal(after)}"
            each.append(f"{lead} {arguments}")
        opening = "" if in_one_piece else self._literal(before)
        return f"{opening} {self._rule(' | '.join(each))} {self._literal(tail)}"

    def _arguments(self, schema: Json, pairs: Pairs | None) -> str:
        if pairs is None:
            return self._value(schema, schema, JSON_PAIRS, 0)
        found = _only_branch(SchemaView(schema, [{key: schema[key] for key in schema if key != "type"}]))
        if found is not None and keywords(found) <= OBJECT_KEYWORDS:
            return self._members(schema, found, pairs, 0)
        if self._is_strict:
            others = ", ".join(sorted(keywords(found or schema) - OBJECT_KEYWORDS))
            raise InputError(f"this model writes arguments one by one, so {others} cannot hold for them as a whole.")
        return self._members(schema, {}, pairs, 0)

    def _members(self, root: Json, schema: Json, pairs: Pairs, depth: int) -> str:
        """An object's pairs in any order. The rule's parameter has a bit for each key that has been written."""
        required = schema.get("required", [])
        if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
            raise InputError("required must be a list of names.")
        required = list(dict.fromkeys(required))
        if len(required) > MAX_TRACKED:
            raise InputError(f"it has over {MAX_TRACKED} required arguments.")
        named = properties(schema)
        other = schema.get("additionalProperties", not named)
        keys = list(dict.fromkeys([*required, *named]))
        options = [
            self._pair(root, named.get(key, schema.get("additionalProperties", True)), pairs, key, depth)
            for key in keys
        ]
        self._pairs.update(options)
        if len(self._pairs) > MAX_PAIRS:
            raise InputError(f"with it, the tools have over {MAX_PAIRS:,} distinct arguments.")
        tracked, repeated = options[:MAX_TRACKED], options[MAX_TRACKED:]
        if other is not False:
            word = r'/[^"\\\x00-\x1f]+/' if pairs is JSON_PAIRS else r"/[\w.-]+/"
            unknown = f"({word} & ~({' | '.join(map(_quoted, keys))}))" if keys else word
            repeated.append(self._pair(root, other, pairs, None, depth, unknown))
        if not tracked and not repeated:
            return ""
        separator = self._literal(pairs.separator)
        # `@` stands for the rule's own name. A pair's rule has no quoted text, so none can hold that sign.
        steps = [f"{each} @rest::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(tracked)]
        steps += [f"{each} @rest::_" for each in repeated]
        body = " | ".join(steps)
        if (key := f"{body} {separator} {len(required)}") not in self._names:
            name = self._names[key] = f"pairs_{len(self._names)}"
            done = f" %if is_ones([0:{len(required)}])" if required else ""
            has_more = "" if repeated else f" %if not(is_ones([0:{len(tracked)}]))"
            self._lines.append(f"{name}::_ : {body.replace('@', name + '_')}")
            self._lines.append(f'{name}_rest::_ : ""{done} | {separator} {name}::_{has_more}')
        return self._rule(f"{self._names[key]}::0x0" + ("" if required else ' | ""'))

    def _pair(self, root: Json, schema: Any, pairs: Pairs, key: str | None, depth: int, unknown: str = "") -> str:
        """The pair of this `key`, or of any that the terminal `unknown` matches."""
        before, _, after = pairs.head.rstrip().partition("$key")
        if pairs is JSON_PAIRS:
            before, after = "", ":"
            written = self._rule(f'"\\"" {unknown} "\\""', "KEY") if key is None else _quoted(_quoted(key))
        else:
            written = self._rule(unknown, "KEY") if key is None else _quoted(key)

        def head(is_text: str) -> str:
            return f"{self._literal(before)} {written} {self._literal(after.replace('$is_text', is_text))}"

        view, closer = SchemaView(root, [schema]), pairs.tail.strip()
        may_be_text = not self._is_strict and (not view.types or "string" in view.types)
        if pairs.quote or not (view.choices or view.is_plain_text or may_be_text):
            value = self._value(root, schema, pairs if pairs.quote else JSON_PAIRS, depth + 1)
            if pairs is not JSON_PAIRS and view.is_exact and [keywords(each) for each in view.branches] == [{"type"}]:
                value += ' | "True" | "False"' if view.types == {"boolean"} else ""  # as many templates show them
            return self._rule(f"{head('false')} {SPACE} ({value}) {self._literal(pairs.tail)}")
        if view.choices:
            texts = [(head("false"), "null") if each is None else (head("true"), each) for each in view.choices]
            listed = " | ".join(f"{start} {_quoted(pairs.padding + text + pairs.padding)}" for start, text in texts)
            return self._rule(f"({listed}) {self._literal(pairs.tail.lstrip())}")
        heads = " | ".join(dict.fromkeys([head("true"), head("false")]))
        return self._rule(f"({heads}) {self._up_to(self._free_text([closer], []), closer)} {SPACE}")

    def _value(self, root: Json, schema: Any, pairs: Pairs, depth: int) -> str:
        key = (id(root), id(schema), pairs, depth)
        if key not in self._values:
            self._values[key] = self._spelled_out(root, schema, pairs, depth) or self._json(standalone(root, schema))
        return self._values[key]

    def _spelled_out(self, root: Json, schema: Any, pairs: Pairs, depth: int) -> str | None:
        """A rule for what llguidance's JSON lacks: keys in any order, and strings between the format's own quotes."""
        view, has_own_quotes = SchemaView(root, [schema]), pairs.quote != '"'
        if depth > MAX_DEPTH or (self._is_strict and not has_own_quotes):
            return None
        if has_own_quotes:
            quote, is_unknown = self._literal(pairs.quote), not self._is_strict and not view.types
            if view.choices:
                listed = ('"null"' if each is None else f"{quote} {_quoted(each)} {quote}" for each in view.choices)
                return self._rule(" | ".join(listed))
            if view.is_plain_text or is_unknown or (not self._is_strict and "string" in view.types):
                text = f"{quote} {self._up_to(self._free_text([pairs.quote], []), pairs.quote)}"
                return self._rule(f"{text} | {self._json(standalone(root, schema))}")
        nullable = [each for each in view.branches if each == {"type": "null"}]
        others = [each for each in view.branches if each not in nullable]
        if not view.is_exact or len(others) != 1:
            return None
        [found], or_null = others, ' | "null"' if nullable else ""
        inner = pairs if has_own_quotes else JSON_PAIRS
        if found.get("type") == "object" and keywords(found) <= OBJECT_KEYWORDS:
            if has_own_quotes or 0 < len(properties(found)) <= MAX_TRACKED:
                return self._rule(f'"{{" {SPACE} {self._members(root, found, inner, depth)} {SPACE} "}}"{or_null}')
        elif found.get("type") == "array" and keywords(found) == {"type", "items"} and isinstance(found["items"], dict):
            item = self._value(root, found["items"], inner, depth + 1)
            return self._rule(f'"[" {SPACE} ({item} ("," {SPACE} {item})* {SPACE})? "]"{or_null}')
        return None

    def _json(self, schema: Json) -> str:
        text = json.dumps(enforceable(schema, self._patterns), ensure_ascii=False, separators=(",", ":"))
        return self._rule(f"%json {text}", comment=self._comment)

    def _literal(self, pattern: str) -> str:
        """A format's own text. Its whitespace is optional, but for a space between two words."""
        parts = []
        for part in re.split(rf"({PLACEHOLDER.pattern}|(?<!\w)\s+|\s+(?!\w)|[{{,])", pattern):
            if part.isspace():
                parts.append(SPACE)
            elif part in ("$id", "$index"):
                parts.append("/[A-Za-z0-9]{9}/" if part == "$id" else "/[0-9]{1,4}/")
            else:
                pieces = filter(None, self._token.split(part))
                parts += [f"<[{self._tokens[each]}]>" if each in self._tokens else _quoted(each) for each in pieces]
        return self._rule(" ".join(parts)) if len(parts) > 2 else " ".join(parts)  # a name keeps the grammar short

    def _rule(self, body: str, prefix: str = "rule", options: str = "", comment: str = "") -> str:
        """The name of a rule with this body. Equal ones are written once."""
        if (key := f"{prefix}{options}{body}") not in self._names:
            self._names[key] = f"{prefix}_{len(self._names)}"
            self._lines += filter(None, [comment, f"{self._names[key]}{options}: {body}"])
        return self._names[key]


def _only_branch(view: SchemaView) -> Json | None:
    return view.branches[0] if view.is_exact and len(view.branches) == 1 else None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
