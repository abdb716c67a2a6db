"""What a tool's schema says of one value: enough to give it its type, and to know how it can be written."""

import functools
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
ANNOTATIONS |= {"$schema", "$defs", "definitions"}
JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
FEW_VALUES: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


def resolve(root: Schema, reference: Any) -> Any:
    """What a `$ref` within the document points to, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        step = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(number): each for number, each in enumerate(target)}
        target = target.get(step) if isinstance(target, dict) else None
    return target


def keywords(schema: Schema) -> set[str]:
    """Those that may restrict a value."""
    return schema.keys() - ANNOTATIONS


class SchemaView:
    """A value's alternatives, with references and unions followed. It may allow more than the schema, never less."""

    def __init__(self, root: Schema, schemas: Iterable[Any]) -> None:
        self.root = root
        self.branches: list[Schema] = []
        self.is_exact = True  # the value fits the schema if it fits a branch
        pending, seen = list(schemas), set()
        while pending:
            schema = pending.pop()
            if id(schema) in seen:
                continue
            seen.add(id(schema))
            if not isinstance(schema, dict):
                self.branches.append({})
                self.is_exact &= schema is True
            elif (inner := self._alternatives(schema)) is None:
                self.branches.append(schema)
            else:
                pending += inner
                self.is_exact &= keywords(schema) in ({"$ref"}, {"anyOf"}, {"allOf"})

    def _alternatives(self, schema: Schema) -> list[Any] | None:
        if "type" in schema:
            return None
        if "$ref" in schema:
            return [resolve(self.root, schema["$ref"])]
        for key in ("anyOf", "oneOf", "allOf"):
            if isinstance(inner := schema.get(key), list) and inner and (key != "allOf" or len(inner) == 1):
                return inner
        return None

    @functools.cached_property
    def types(self) -> frozenset[str]:
        """JSON's types, with an integer as a number. It is empty if the schema does not tell."""
        each = [_types(branch) for branch in self.branches]
        return frozenset().union(*each) if all(each) else frozenset()

    @functools.cached_property
    def keys(self) -> list[str]:
        return [key for branch in self.branches for key in properties(branch)]

    def member(self, key: str) -> "SchemaView":
        def of(branch: Schema) -> Any:
            other = True if "patternProperties" in branch else branch.get("additionalProperties", True)
            return properties(branch).get(key, other)

        return SchemaView(self.root, map(of, self._branches_of("object")))

    @functools.cached_property
    def item(self) -> "SchemaView":
        arrays = self._branches_of("array")
        return SchemaView(self.root, (True if "prefixItems" in each else each.get("items", True) for each in arrays))

    @functools.cached_property
    def is_plain_text(self) -> bool:
        """Whether it allows any string, and nothing else but perhaps null."""
        is_free = all(keywords(branch) == {"type"} for branch in self.branches)
        return self.is_exact and is_free and self.types - {"null"} == {"string"}

    @functools.cached_property
    def choices(self) -> list[str | None]:
        """All values, if it lists them and each is null or a string without markup."""
        values: list[Any] = []
        for branch in self.branches:
            listed = [None] if branch.get("type") == "null" else _listed(branch)
            if not listed or keywords(branch) - {"type"} not in (set(), {"enum"}, {"const"}):
                return []
            values += [value for value in listed if _type_of(value) in _types(branch)]
        are_words = all(value is None or (isinstance(value, str) and not {"<", "\\"} & set(value)) for value in values)
        return values if self.is_exact and are_words else []

    @functools.cached_property
    def scalars(self) -> list[Any]:
        """All values, each once, if it lists them and none is an array or an object."""
        values = {}
        for branch in self.branches:
            listed = _listed(branch) or FEW_VALUES.get(str(branch.get("type")))
            if not listed or any(isinstance(value, list | dict) for value in listed):
                return []
            values.update({(_type_of(value), value): value for value in listed})  # 1 is 1.0, but is not true
        return list(values.values())

    def _branches_of(self, kind: str) -> list[Schema]:
        return [branch for branch in self.branches if kind in (_types(branch) or {kind})]


ANY_VALUE = SchemaView({}, [True])


def view_of(function: Schema) -> SchemaView:
    """The view of a tool's arguments."""
    parameters = function.get("parameters", {})
    return SchemaView(parameters, [parameters])


def properties(schema: Schema) -> Schema:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def _listed(schema: Schema) -> list[Any]:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else []


def _type_of(value: Any) -> str:
    return JSON_TYPES.get(type(value), "null")


def _types(schema: Schema) -> frozenset[str]:
    if "type" not in schema:
        return frozenset(map(_type_of, _listed(schema)))
    names = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    return frozenset("number" if name == "integer" else str(name) for name in names)
