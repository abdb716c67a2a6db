"""`--config FILE`: a command's flags as YAML, in the form that vLLM reads. The command line wins over the file."""

import argparse
import contextlib
import difflib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import yaml

from optimum_gen.cli.parsing import Parser
from optimum_gen.cli.spellings import NEGATION, negated, with_underscores
from optimum_gen.errors import InputError
from optimum_gen.files.text import read_text
from optimum_gen.keywords.declaring import BOOLEANS

MAX_CHARACTERS = 1 << 18
MAX_ITEMS = 4096  # keys, values, lists and mappings
MAX_DEPTH = 8
MAX_ALIASES = 64
MAX_LISTED_FAULTS = 30

SWITCH_VALUES = BOOLEANS | {"on": True, "off": False}
NULLS = ("~", "null", "Null", "NULL", "None")
NOT_IN_A_FILE = ("--config", "--help", "--help_all")
# Flags that set one thing, so that any of them on the command line overrides all of them in the file.
SAME_SETTING = {"model": "model_name_or_path", "bf16": "dtype"}


class Setting(NamedTuple):
    """The value that a file gives one flag."""

    value: Any
    line: int


def parse_with_config(parser: Parser, argv: Sequence[str] | None) -> argparse.Namespace:
    """The parsed command line, with what it leaves out taken from its `--config` file.

    `config_places` says where the file sets each value that was taken from it.
    """
    args = parser.parse_args(argv)
    args.config_places = {}
    if args.config is None:
        return args
    overridden = {SAME_SETTING.get(name, name) for name in parser.values_set_by(argv)}
    for name, setting in read_config(parser, args.config).items():
        if SAME_SETTING.get(name, name) not in overridden:
            setattr(args, name, setting.value)
            args.config_places[name] = f"{args.config}, line {setting.line}"
    return args


@contextlib.contextmanager
def naming_config_lines(args: argparse.Namespace) -> Iterator[None]:
    """If an error in this block names a flag that the config file has set, add the file and the line."""
    try:
        yield
    except InputError as error:
        words = set(re.findall(r"(?:^|--|(?=\w+_))(\w+)", str(error)))
        places = [f"{name} is set in {place}." for name, place in args.config_places.items() if name in words]
        if not places:
            raise
        raise InputError(" ".join([str(error), *places])) from error


def read_config(parser: Parser, path: str) -> dict[str, Setting]:
    """The file's settings, by the names that `parser` gives them. All faulty keys are named in one error."""
    settings: dict[str, Setting] = {}
    faults = []
    for key, value in _entries(path):
        line = key.start_mark.line + 1
        try:
            for name, parsed in _parse_entry(parser, key, value).items():
                if name in settings:
                    raise InputError(f"{key.value} repeats the setting of line {settings[name].line}. Keep one.")
                settings[name] = Setting(parsed, line)
        except InputError as error:
            faults.append(f"{path}, line {line}: {error}")
        if len(faults) == MAX_LISTED_FAULTS:
            break
    if faults:
        raise InputError("\n".join(faults))
    return settings


def _entries(path: str) -> list[tuple[yaml.Node, yaml.Node]]:
    """The file's keys and values, as nodes. Those keep their lines, and a name such as 1.10 or no stays as written."""
    text = read_text(path, most=MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} is too large for a config: the limit is {MAX_CHARACTERS:,} characters.")
    if pasted := re.search(r"^ *(?:[\w.-]+:|-)?\xa0", text, re.MULTILINE):  # YAML would blame a later line
        line = text.count("\n", 0, pasted.end()) + 1
        raise InputError(f"{path}, line {line}: this has a no-break space. Type an ordinary one.")
    # PyYAML's own messages quote the line, which may hold an API key.
    try:
        _require_modest(text, path)
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark if error.context == "while scanning a simple key" else error.problem_mark
        problem = " ".join(filter(None, [error.context, error.problem]))
        problem = re.sub(r"(alias|anchor|handle) '.*", r"\1", problem)  # a value that begins with *, & or !
        raise InputError(f"{path}, line {mark.line + 1 if mark else 1}: this is not YAML ({problem:.120}).") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{path}, line {line}: YAML allows no control character.") from None
    if root is None:  # as a failed export leaves it. The server would start without the keys that it was to hold
        raise InputError(f"{path} holds no setting. Add one, or drop --config.")
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path}, line {root.start_mark.line + 1}: expected lines such as `port: 8000`.")
    return root.value


def _require_modest(text: str, path: str) -> None:
    """Check the limits before anything is built. An alias is never copied, so it cannot multiply the size."""
    items = depth = aliases = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        items += isinstance(event, yaml.NodeEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        place = f"{path}, line {event.start_mark.line + 1}"
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise InputError(f"{place}: a config takes no YAML tag. Put a value that begins with ! in quotes.")
        counts = (items, MAX_ITEMS, "keys and values"), (depth, MAX_DEPTH, "levels"), (aliases, MAX_ALIASES, "aliases")
        for count, limit, what in counts:
            if count > limit:
                raise InputError(f"{place}: a config may have at most {limit:,} {what}.")


def _parse_entry(parser: Parser, key_node: yaml.Node, node: yaml.Node) -> dict[str, Any]:
    """What one key sets. It is read by the parser itself, so a file and a command line cannot differ."""
    key = key_node.value
    if not (isinstance(key_node, yaml.ScalarNode) and re.fullmatch(r"\w[\w.-]{0,79}", key, re.ASCII)):
        raise InputError("a key must be the name of a flag without its dashes, such as max_length.")
    flag = f"--{key}"
    if with_underscores(flag) in NOT_IN_A_FILE:
        raise InputError(f"{key} cannot be set in a config.")
    is_null = isinstance(node, yaml.ScalarNode) and node.style is None and node.value in NULLS
    takes_value = parser.takes_value(flag)
    if takes_value is None:
        if is_null and parser.advice(flag):  # as in vLLM's `quantization: null`, which asks for nothing
            return {}
        raise InputError(_unknown(parser, key))
    if is_null or (isinstance(node, yaml.SequenceNode) and not node.value):
        if "key" in key:
            raise InputError(f"{key} is empty. Give it a value, or remove the line.")
        return {}
    if not takes_value:
        return _parse_switch(parser, key, node)
    if isinstance(node, yaml.SequenceNode):
        return _parse_list(parser, key, node)
    return _parse_value(parser, key, _text(key, node))


def _parse_switch(parser: Parser, key: str, node: yaml.Node) -> dict[str, Any]:
    is_on = SWITCH_VALUES.get(node.value.lower()) if isinstance(node, yaml.ScalarNode) else None
    if is_on is None:
        raise InputError(f"{key} must be true or false.")
    flag = f"--{key}"
    if not is_on and NEGATION.match(flag):
        return {}
    return parser.values_set_by([flag if is_on else negated(flag)])


def _parse_list(parser: Parser, key: str, node: yaml.SequenceNode) -> dict[str, Any]:
    if len(node.value) == 1:
        return _parse_value(parser, key, _text(key, node.value[0]))
    joined: dict[str, list[Any]] = {}
    for item in node.value:  # one at a time, since a value may begin with a dash
        for name, values in _parse_value(parser, key, _text(key, item)).items():
            if not isinstance(values, list):
                is_key = name in ("api_key", "api_keys")
                cure = " For several keys, use api_key_file, or write `api_keys: KEY,KEY`." if is_key else ""
                raise InputError(f"{key} takes one value, and not a list.{cure}")
            joined.setdefault(name, []).extend(values)
    return joined


def _parse_value(parser: Parser, key: str, text: str) -> dict[str, Any]:
    if (allowed := parser.needless.get(with_underscores(f"--{key}"))) and text not in allowed:
        raise InputError(parser.refusal(f"--{key}", key))
    try:
        return parser.values_set_by([f"--{key}={text}"])
    except InputError as error:
        problem = re.sub(r"^argument \S+: |\. See --help\.$", "", str(error))
        raise InputError(f"{key}: {problem:.200}.") from error


def _text(key: str, node: yaml.Node) -> str:
    """One value, as it would be typed behind the flag."""
    if isinstance(node, yaml.ScalarNode):
        if not node.value and node.style is None:  # usually a variable that a template left unset
            raise InputError(f"{key} has no value. Give it one, or remove the line.")
        return node.value
    if isinstance(node, yaml.MappingNode) and with_underscores(f"--{key}") == "--lora_modules":
        fields = {name.value: value.value for name, value in node.value if name.value in ("name", "path")}
        if len(fields) == 2 and all(isinstance(each, str) for each in fields.values()):
            return json.dumps(fields)
        raise InputError(f"each of {key} must be NAME=PATH, or have a name and a path.")
    raise InputError(f"{key} takes plain values, with no mapping or list inside.")


def _unknown(parser: Parser, key: str) -> str:
    refusal = parser.refusal(f"--{key}", key)
    if parser.advice(f"--{key}"):
        return refusal
    near = difflib.get_close_matches(with_underscores(f"--{key}"), parser.long_flags(), n=1, cutoff=0.8)
    return f"{refusal} Did you mean {near[0][2:]}?" if near else refusal
