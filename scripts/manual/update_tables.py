"""Rewrites the manual's tables of flags, options, request fields, models and defaults from the code.

A page marks each one's place with `<!--table:NAME-->` and `<!--end-->`, where NAME is a key of `TABLES`.
"""

import argparse
import importlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from optimum_gen.cli import generate, serve
from optimum_gen.cli.commands import COMMANDS, parser_of
from optimum_gen.cli.spellings import negated, with_underscores
from optimum_gen.devices.base import Device
from optimum_gen.devices.cpu.device import CpuDevice
from optimum_gen.diagnostics.tiny import tiny_config
from optimum_gen.keywords.declaring import declared
from optimum_gen.model import registry
from optimum_gen.options import Options
from optimum_gen.params import DEFAULT_NEW_TOKENS, FALLBACKS, SamplingParams
from optimum_gen.server.protocols import chat, completions, nemo
from optimum_gen.server.sampling_body import WITHOUT_EFFECT
from optimum_gen.startup import pooling

REFERENCE = Path(__file__).resolve().parents[2] / "docs" / "reference"
# The flags of `eval` are lm-eval's own, and run_generation.py has those of `generate`.
DOCUMENTED = [*(name for name in COMMANDS if name != "eval"), "run_lm_eval.py"]
# Commands word these flags differently, but mean the same.
ONE_MEANING = {"--adapter", "--column_name", "--device", "--encoding", "--model_revision", "--seed", "--skip_warm_up"}
ONE_MEANING |= {"--subfolder", "--token", "--use_chat_template", "--warm_up_scoring"}
PLACE = re.compile(r"(<!--table:(\w+)-->\n).*?(<!--end-->)", re.DOTALL)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


@dataclass
class Flag:
    """One flag, gathered from all the commands that take it."""

    group: str  # its heading in the help of the first of them
    spellings: list[str] = field(default_factory=list)
    commands_by_help: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def commands(self) -> frozenset[str]:
        return frozenset(command for commands in self.commands_by_help.values() for command in commands)


def gather_flags() -> list[Flag]:
    flags: dict[str, Flag] = {}
    for command in DOCUMENTED:
        for group in parser_of(command)._action_groups:
            for action in group._group_actions:
                if not action.option_strings or action.help == argparse.SUPPRESS or action.dest.startswith("help"):
                    continue
                own, *others = action.option_strings
                flag = flags.setdefault(own, Flag(str(group.title), [own + _value(action)]))
                flag.spellings += [spelling for spelling in others if spelling not in flag.spellings]
                text = ((action.help or "") % vars(action)).partition("; in vLLM, ")[0]  # those have their own table
                if own in ONE_MEANING:
                    text = next(iter(flag.commands_by_help), text)
                flag.commands_by_help[text].append(command)
    return list(flags.values())


def _value(action: argparse.Action) -> str:
    """What follows the flag, where that tells more than its help does."""
    if action.choices:
        return " {" + ",".join(map(str, action.choices)) + "}"
    return " N" if action.metavar == "N" and re.search(r"\bN\b", action.help or "") else ""


def _meaning(flag: Flag, usual: frozenset[str]) -> str:
    """The flag's help. It names commands only where they differ from the `usual` ones of its table."""
    [(first, first_commands), *others] = flag.commands_by_help.items()
    parts = [first if usual <= flag.commands else f"in {listed(first_commands)}: {first}"]
    if usual <= flag.commands and (further := sorted(set(first_commands) - usual)):
        parts.append(f"also in {listed(further)}")
    for text, commands in others:
        purpose, _, default = text.partition(" (default: ")
        differs_in_default = default and first.startswith(purpose)
        parts.append(f"in {listed(commands)}: " + (f"default {default[:-1]}" if differs_in_default else text))
    meaning = re.sub(r"\(default: the checkpoint's, else ([\w.]+)\)", r"(default: \1\\*)", "; ".join(parts))
    return re.sub(r"(?<![`\w])(--[\w-]+)", r"`\1`", meaning)


def flag_tables() -> str:
    """A table for each group of flags that several commands share, and one for each command's own."""
    groups = defaultdict(list)
    for flag in gather_flags():
        groups[flag.group if flag.group != "options" else min(flag.commands)].append(flag)
    [(loaders, _)] = Counter(flag.commands for flag in groups["model"]).most_common(1)
    sections: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
    for group, flags in groups.items():
        [(usual, _)] = Counter(flag.commands for flag in flags).most_common(1)
        title = group[0].upper() + group[1:] if len(usual) > 1 else listed(usual)
        header = "Meaning" if len(usual) == 1 or usual == loaders else f"Meaning in {listed(sorted(usual))}"
        sections[title, header] += [(listed(flag.spellings), _meaning(flag, usual)) for flag in flags]
    tables = [f"### {title}\n\n{table(['Flag', header], rows)}" for (title, header), rows in sections.items()]
    return "\n\n".join([f"A table that names no command applies to {listed(sorted(loaders))}.", *tables])


def vllm_flags() -> str:
    rows = []
    for action in parser_of("serve")._actions:
        spelling, ours = getattr(action, "vllm", None), next(iter(action.option_strings), "")
        if spelling is None or with_underscores(spelling.flag) == ours:
            continue
        if spelling.is_opposite:
            ours = negated(ours)
        theirs = listed(filter(None, [spelling.flag, spelling.short]))
        rows.append((theirs, f"`{ours} {spelling.stands_for}`" if spelling.stands_for else f"`{ours}`"))
    return table(["vLLM", "Here"], rows)


def keywords(cls: type) -> str:
    """The keywords that have a flag, whose help the page of flags gives."""
    return listed(f"{name}={each.default!r}" for name, each in declared(cls).items() if each.help) + "."


def request_fields() -> str:
    def keys(body: Any) -> set[str]:
        return {each.alias or name for name, each in body.model_fields.items()}

    of_completions, of_chat = keys(completions.CompletionBody), keys(chat.ChatBody)
    rows = {
        "Both": of_completions & of_chat,
        "Completions": of_completions - of_chat,
        "Chat": of_chat - of_completions,
        "Accepted and ignored": WITHOUT_EFFECT - of_chat,
    }
    return table(["Route", "Fields"], [(route, listed(sorted(names))) for route, names in rows.items()])


def families() -> str:
    by_kind = defaultdict(list)
    for model_type in registry.built_in_types():
        architecture = registry.find_family(model_type).architecture(tiny_config(model_type))
        kind = "Hybrid" if architecture.is_recurrent else "Mixture of experts" if architecture.mixture else "Dense"
        release = getattr(importlib.import_module(f"{registry.PACKAGE}.{model_type}"), "NEEDS_TRANSFORMERS", None)
        by_kind[kind].append(f"`{model_type}` ({release})" if release else f"`{model_type}`")
    header = ["Kind", f"The {len(registry.built_in_types())} values of `model_type`"]
    return table(header, [(kind, ", ".join(names)) for kind, names in by_kind.items()])


def entry_point_defaults() -> str:
    command = generate.build_parser().parse_args([])
    script = generate.build_parser(habana_defaults=True).parse_args([])
    budget = f"{DEFAULT_NEW_TOKENS}\\*"
    top_k = f"{FALLBACKS['top_k']}\\*"
    served_budget = f"completions {completions.DEFAULT_MAX_TOKENS}\\*; NeMo {nemo.DEFAULT_NEW_TOKENS}\\*"
    rows = [
        ("`dtype`", "checkpoint's", "checkpoint's", "checkpoint's", "float32"),
        ("Fast path", "on", "on", "on", "on" if script.use_hpu_graphs else "off"),
        (
            "`batch_size`",
            Options().batch_size,
            f"{Options().batch_size}; {generate.JOB_BATCH_SIZE} in a paged job",
            f"{serve.LEAST_BATCH_SIZE}; on a card, what fits",
            script.batch_size,
        ),
        ("KV cache", "slots", "slots; paged in a job or `chat`", "paged", "slots; paged in a job"),
        ("Prompt lookup on a CPU", "on", "on", "on", "off"),
        ("Decoding", "greedy", "greedy", "sampling", "greedy"),
        ("New tokens", budget, budget, served_budget, script.max_new_tokens),
        ("New tokens in a chat", *["all that fit\\*"] * 3, script.max_new_tokens),
        ("`top_k`", top_k, top_k, "off\\*", script.default_top_k or "off"),
        ("`top_p`", "off\\*", "off\\*", f"off\\*; NeMo {nemo.DEFAULT_TOP_P}\\*", "off\\*"),
        ("`num_beams`", "1\\*", "1\\*", 1, script.num_beams),
        ("`seed`", SamplingParams().seed or "random", command.seed, "random", script.seed),
    ]
    return table(["Setting", "Python", "`generate`, `chat`", "`serve`", "`run_generation.py`"], rows)


def device_defaults() -> str:
    def by_device(cpu: object, card: object) -> tuple[object, ...]:
        return card, cpu, card

    rows = [
        ("Fast path", "HPU graphs, or `hpu_backend` in eager mode", "C++ kernels", "CUDA graphs"),
        ("Fused attention", "prefill, unless FP8", "every step", "every step"),
        ("`page_size`", *by_device(CpuDevice.default_page_size, Device.default_page_size)),
        ("`prefill_chunk`", *by_device(CpuDevice.default_prefill_chunk, Device.default_prefill_chunk)),
        ("`prefill_chunk` to embed or rerank", *by_device(pooling.CPU_STEP, pooling.CARD_STEP)),
    ]
    return table(["Setting", "Gaudi", "CPU", "CUDA"], rows)


TABLES: dict[str, Callable[[], str]] = {
    "flags": flag_tables,
    "vllm_flags": vllm_flags,
    "options": lambda: keywords(Options),
    "sampling_params": lambda: keywords(SamplingParams),
    "request_fields": request_fields,
    "families": families,
    "entry_point_defaults": entry_point_defaults,
    "device_defaults": device_defaults,
}


def refreshed(page: str) -> str:
    """A page's text, with each of its tables as the code gives it now."""
    return PLACE.sub(lambda place: f"{place[1]}\n{TABLES[place[2]]()}\n\n{place[3]}", page)


if __name__ == "__main__":
    for path in REFERENCE.glob("*.md"):
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
