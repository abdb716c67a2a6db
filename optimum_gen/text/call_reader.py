"""Reads tool calls in a model's format, and gives them out in pieces as they are written."""

import json
import re
from collections.abc import Iterable

from optimum_gen.results import CallPiece, Delta, ToolCall
from optimum_gen.text.formats import CallFormat, Pairs, atoms
from optimum_gen.text.json_reader import BETWEEN_MEMBERS, JsonReader, escaped, mended, typed
from optimum_gen.text.scanner import SPACE, Scanner, Waiting, any_but
from optimum_gen.text.schema_view import SchemaView, view_of
from optimum_gen.text.tools import MAX_NAME, Tools

NOT_IN_NAMES = "<>[](){}\"'=,"
NAME_KEYS = ("name", "tool_name")
ARGUMENTS_KEYS = ("arguments", "parameters", "args")
ID_KEYS = ("id", "tool_call_id", "type")
STRAY_BRACES = re.compile(r"\}*")
# How a value that is no string may start.
STARTS = {
    "object": ("{",),
    "array": ("[",),
    "number": tuple("-0123456789"),
    "boolean": ("true", "false", "True", "False"),
    "null": ("null", "None"),
}


class CallLog:
    """The calls of one answer, and the pieces of them that have not been given out."""

    def __init__(self, tools: Tools, form: CallFormat) -> None:
        self.calls: list[ToolCall] = []
        self._form, self._parallel, self._drops_all = form, tools.parallel, tools.drops_calls
        self._open: CallPiece | None = None  # the first piece of the call that is being written
        self._arguments: list[str] = []
        self._pieces: list[tuple[CallPiece, list[str]]] = []
        self._given = 0

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def begin(self, name: str) -> None:
        """A call beyond those that were asked for is read, and dropped."""
        if not self._drops_all and (self._parallel or not self.calls):
            name = name.encode(errors="backslashreplace").decode()
            self._open, self._arguments = CallPiece(len(self.calls), self._form.new_id(), name), []
            self._pieces.append((self._open, []))

    def write(self, text: str) -> None:
        if self._open is not None:
            if not self._pieces:
                self._pieces.append((CallPiece(self._open.index), []))
            self._pieces[-1][1].append(text)
            self._arguments.append(text)

    def finish(self) -> None:
        if self._open is not None:
            self.calls.append(ToolCall(str(self._open.id), str(self._open.name), "".join(self._arguments)))
            self._open = None

    def add(self, name: str, arguments: str) -> None:
        """A call that is known only once it is whole."""
        self.begin(name)
        self.write(arguments)
        self.finish()

    def give(self, delta: Delta) -> Delta:
        """Adds what is new to `delta`."""
        delta.call_pieces = [CallPiece(head.index, head.id, head.name, "".join(texts)) for head, texts in self._pieces]
        delta.calls = self.calls[self._given :]
        self._pieces, self._given = [], len(self.calls)
        return delta


class CallReader:
    """Until a call has its name, it may yet prove to be text. From then on it is a call, whatever follows."""

    def __init__(self, scanner: Scanner, tools: Tools, form: CallFormat, log: CallLog) -> None:
        self._scanner, self._functions, self._form, self._log = scanner, tools.callable, form, log

    def read(self, is_first: bool) -> Waiting[bool]:
        """Reads a run of calls. Failing that, it stops behind what it has tried, so that no text is tried twice."""
        scanner = self._scanner
        start = furthest = scanner.at
        for spelling in self._form.spellings:
            scanner.at = start
            if (spelling.is_bare and not is_first) or not (yield from scanner.ahead(spelling.trigger)):
                continue
            if (yield from self._call(spelling, spelling.start)):
                yield from self._further_calls(spelling)
                return True
            furthest = max(furthest, scanner.at)
        scanner.at = furthest
        return False

    def _further_calls(self, spelling: CallFormat) -> Waiting[None]:
        scanner = self._scanner
        while spelling.start or spelling.is_bare:  # otherwise each call has a trigger of its own
            start = scanner.at
            yield from self._skip(spelling.separator)
            yield from scanner.run(SPACE)
            if not (yield from scanner.peek()) or (yield from scanner.ahead(*atoms(spelling.end)[:1])):
                break
            if not (yield from self._call(spelling)):
                scanner.at = start
                break
        yield from self._skip(spelling.end)

    def _call(self, spelling: CallFormat, start: str = "") -> Waiting[bool]:
        is_object = "$object" in spelling.call
        head, _, tail = spelling.call.partition("$object" if is_object else "$arguments")
        with self._scanner.needing_more(not spelling.is_bare):
            fields = yield from self._match(start + head, self._functions)
            if fields is None:
                return False
            if not (yield from (self._object(spelling) if is_object else self._named(spelling, fields["$name"], tail))):
                return False
        self._log.finish()
        if not spelling.pairs:
            yield from self._scanner.run(STRAY_BRACES)
        yield from self._skip(tail)
        return True

    def _accepts(self, spelling: CallFormat, name: str) -> bool:
        """Behind a marker, a wrong name is a call too: the client can then tell the model of its mistake."""
        return name in self._functions if spelling.is_bare else 0 < len(name) <= MAX_NAME

    def _view(self, name: str) -> SchemaView:
        return view_of(self._functions.get(name, {}))

    def _named(self, spelling: CallFormat, name: str, tail: str) -> Waiting[bool]:
        """The arguments of a call whose name stood before them."""
        scanner = self._scanner
        yield from scanner.run(SPACE)
        if not self._accepts(spelling, name):
            return False
        pairs = spelling.pairs
        is_json = bool((yield from scanner.ahead("{")))
        starts = [*atoms(tail)[:1], *(atoms(pairs.head)[:1] if pairs else ())]
        if not (is_json or "$key" in starts or (yield from scanner.ahead(*starts))):
            return False
        self._log.begin(name)
        with scanner.needing_more():
            if is_json:
                yield from JsonReader(scanner).value(self._view(name), self._log.write)
            elif pairs:
                yield from self._pairs(pairs, name, tail)
            else:
                self._log.write("{}")
        return True

    def _object(self, spelling: CallFormat) -> Waiting[bool]:
        """A call that is one JSON object. Its keys may come in any order."""
        scanner, reader = self._scanner, JsonReader(self._scanner)
        if not (yield from scanner.take_spaced("{")):
            return False
        name, arguments, others = "", "", []
        while (yield from reader.has_member()):
            key = yield from reader.key()
            if key in ARGUMENTS_KEYS and self._accepts(spelling, name) and (yield from scanner.ahead("{")):
                self._log.begin(name)
                with scanner.needing_more():
                    yield from reader.value(self._view(name), self._log.write)
                yield from self._rest_of_object(reader)
                return True
            if spelling.is_bare and key not in (*NAME_KEYS, *ARGUMENTS_KEYS, *ID_KEYS):
                return False  # it is data, which should not be held back
            value = yield from reader.text()
            if key in NAME_KEYS and not name and value.startswith('"'):
                name = json.loads(value)
            elif key in ARGUMENTS_KEYS:
                arguments = json.loads(value).strip() if value.startswith('"') else value
            elif key not in ID_KEYS:
                others.append(f'"{escaped(key)}": {value}')
        if arguments in ("", "null"):  # they may stand beside the name
            arguments = "{" + ", ".join(others) + "}"
        if not self._accepts(spelling, name) or not arguments.startswith("{"):
            return False
        self._log.add(name, mended(arguments, self._view(name))[0])
        return True

    def _rest_of_object(self, reader: JsonReader) -> Waiting[None]:
        with self._scanner.needing_more(False):  # the call is whole already
            while (yield from self._scanner.take_spaced(",")):
                yield from self._scanner.run(SPACE)
                if not (yield from self._scanner.ahead('"', "'")):
                    break
                yield from reader.key()
                yield from reader.text()
            yield from self._scanner.take_spaced("}")

    def _pairs(self, pairs: Pairs, name: str, tail: str) -> Waiting[None]:
        scanner, write, view = self._scanner, self._log.write, self._view(name)
        is_strict = bool(self._functions.get(name, {}).get("strict"))
        written: set[str] = set()
        write("{")
        while True:
            start = scanner.at
            yield from scanner.run(BETWEEN_MEMBERS)
            if (fields := (yield from self._match(pairs.head, view.keys))) is None:
                scanner.at = start
                break
            key = fields["$key"]
            write(f'{", " if written else ""}"{escaped(key)}": ')
            written.add(key)
            member = view.member(key)
            # A strict tool's grammar has the model write as JSON what a bare text could not be held to.
            if pairs.quote or (is_strict and not (member.is_plain_text or member.choices)):
                yield from JsonReader(scanner, pairs.quote).value(member, write)
                yield from self._skip(pairs.tail)
            else:
                missing = () if is_strict else {*view.keys} - written
                yield from self._bare_value(pairs, member, fields.get("$is_text") == "true", tail, missing, is_strict)
        yield from scanner.run(BETWEEN_MEMBERS)
        write("}")

    def _bare_value(
        self, pairs: Pairs, view: SchemaView, is_text: bool, tail: str, missing: Iterable[str], is_strict: bool
    ) -> Waiting[None]:
        """A value without quotes, whose type only the schema tells. It is held back only while that is in doubt."""
        scanner, write = self._scanner, self._log.write
        yield from scanner.take(pairs.padding)
        start = scanner.at
        yield from scanner.run(SPACE)
        may_be_text = not view.types or "string" in view.types
        first = yield from scanner.ahead(*(each for kind in view.types or STARTS for each in STARTS.get(kind, ())))
        if not may_be_text and first in ("{", "["):
            yield from JsonReader(scanner).value(view, write)
            yield from self._skip(pairs.tail)
            return
        scanner.at = start
        streams = may_be_text and (is_text or not first)
        held: list[str] = []
        plain = any_but(pairs.tail[0] + "<\n", spaces=False)
        write('"' if streams else "")
        while (text := (yield from scanner.chunk(plain))) or not (
            yield from self._ends_value(pairs, tail, missing, is_strict)
        ):
            text = text or (yield from scanner.take_character())
            if streams:
                write(escaped(text))
            else:
                held.append(text)
        write('"' if streams else typed("".join(held), view))

    def _ends_value(self, pairs: Pairs, tail: str, missing: Iterable[str], is_strict: bool) -> Waiting[bool]:
        """Takes the end of a bare value, if it comes next. A value may spell its closer, and a model may forget it."""
        scanner, start = self._scanner, self._scanner.at
        next_pair, call_end = atoms(pairs.head)[0], atoms(tail)[0]
        yield from scanner.take(pairs.padding)
        if (yield from scanner.take(pairs.tail.strip())):
            end = scanner.at
            yield from scanner.run(SPACE)
            if (yield from scanner.ahead(next_pair, *atoms(tail))) or not (yield from scanner.peek()):
                scanner.at = end
                return True
        elif not is_strict:
            scanner.at = start
            yield from scanner.take("\n")
            has_ended = False
            if (yield from scanner.ahead(next_pair)):
                fields = yield from self._match(pairs.head, missing)
                has_ended = fields is not None and fields["$key"] in missing
            elif (yield from scanner.ahead(call_end)):
                has_ended = (yield from self._match(tail, ())) is not None
            if has_ended:
                scanner.at = start
                return True
        scanner.at = start
        return not (yield from scanner.peek())

    def _match(self, pattern: str, known: Iterable[str]) -> Waiting[dict[str, str] | None]:
        """The values of a pattern's placeholders. A `known` name or key may hold characters that would end another."""
        scanner, fields, parts = self._scanner, {}, atoms(pattern)
        for atom, following in zip(parts, [*parts[1:], " "], strict=False):
            yield from scanner.run(SPACE)
            if atom.startswith("$"):
                word = any_but(NOT_IN_NAMES + following[0])
                odd = [each for each in known if not word.fullmatch(each)] if atom in ("$name", "$key") else []
                quote = yield from scanner.ahead(*([] if odd else ['"', "'"]))
                scanner.at += len(quote)
                value = (yield from scanner.take(*sorted(odd, key=len, reverse=True))) or (yield from scanner.run(word))
                yield from scanner.take(quote)
                if not value:
                    return None
                fields[atom] = value
            elif not (yield from scanner.take(atom)):
                return None
        return fields

    def _skip(self, pattern: str) -> Waiting[None]:
        """Takes those parts of a closing pattern that the model has written."""
        for atom in atoms(pattern):
            if not (yield from self._scanner.take_spaced(atom)):
                self._scanner.take_beginning(atom)
