"""Release 70386aa's import paths, signatures, fields and flags. These tests import only released paths."""

import dataclasses
import importlib
from collections import Counter
from pathlib import Path

import pytest
from released import interface
from released.compare import assert_kept, breaks, stored

from optimum_gen.diagnostics.tiny import tiny_variants

NAMES, FLAGS = stored("names.json"), stored("flags.json")
SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"

# Defaults that changed on purpose. Unset, attention is now fused for prompts on Gaudi, which changes no answer.
NAMES["optimum_gen.options"]["Options"]["keywords"]["use_flash_attention"]["default"] = "None"
for flags in (command["flags"] for command in FLAGS.values()):
    for flag in flags.keys() & {"--use_flash_attention", "--attn_implementation"}:
        flags[flag]["default"] = "None"
# Unset, the fast path is now on, except in optimum-habana's scripts.
NAMES["optimum_gen.options"]["Options"]["keywords"]["use_hpu_graphs"]["default"] = "None"
for name in ("generate", "serve", "calibrate", "plan", "run_server.py"):
    FLAGS[name]["flags"]["--use_hpu_graphs"]["default"] = "None"
# Unset, these now come from the checkpoint, except in run_generation.py. In run_lm_eval.py they have no effect.
for name in ("generate", "plan", "run_lm_eval.py"):
    for flag in ("--max_new_tokens", "--num_beams"):
        FLAGS[name]["flags"][flag]["default"] = "None"
for module in NAMES.values():
    if "SamplingParams" in module:
        module["SamplingParams"]["keywords"]["num_beams"]["default"] = "None"
FLAGS["generate"]["flags"]["--batch_size"]["default"] = "None"  # a job now batches
# A server still keeps its cache. Given, this flag now tells it to do so without pages.
for command in FLAGS.values():
    if command["flags"].get("--reuse_cache", {}).get("default") == "True":
        command["flags"]["--reuse_cache"]["default"] = "False"


@pytest.mark.parametrize("path", NAMES)
def test_a_module_keeps_its_names_and_their_signatures(path):
    module, released = importlib.import_module(path), NAMES[path]
    found = [name for name in released if hasattr(module, name)]
    assert_kept(released, {name: interface.describe(getattr(module, name), released[name]) for name in found})


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command):
    assert_kept(FLAGS[command], interface.command_flags(command, SCRIPTS))


@pytest.mark.parametrize("command", FLAGS)
def test_a_shortened_flag_keeps_its_meaning(command):
    """If this fails, list the new flag that begins the same way in LATER_FLAGS."""
    parser, released = interface.command_parser(command, SCRIPTS), FLAGS[command]["flags"]
    beginnings = Counter(flag[:end] for flag in released for end in range(3, len(flag) + 1))
    for flag in filter(released.get, released):  # not those that were refused
        for short in (flag[:end].rstrip("-_") for end in range(3, len(flag))):
            if beginnings[short] == 1:
                assert repr(parser._option_string_actions[flag]) in repr(parser._parse_optional(short)), short


def test_every_family_keeps_its_tiny_variants():
    released = {(model_type, variant) for model_type, each in stored("variants.json").items() for variant in each}
    assert released <= set(tiny_variants())


@pytest.mark.parametrize(
    ("today", "is_break"),
    [
        (lambda a, b=1, *, c=2: 0, False),
        (lambda a, b=1, d=0, *, e=0, c=2: 0, False),
        (lambda a=0, b=1, c=2: 0, False),
        (lambda a, d=0, b=1, *, c=2: 0, True),
        (lambda a, *, b=1, c=2: 0, True),
        (lambda a, b=1: 0, True),
        (lambda a, b=5, *, c=2: 0, True),
        (lambda a, b, *, c=2: 0, True),
        (lambda a, b=1, *, c=2, d: 0, True),
        (None, True),
    ],
)
def test_only_a_signature_that_breaks_a_call_fails(today, is_break):
    released = interface.describe(lambda a, b=1, *, c=2: 0)
    assert bool(list(breaks(released, interface.describe(today, released)))) == is_break


@pytest.mark.parametrize(("fields", "is_break"), [("abc", False), ("acb", True), ("ba", True), ("a", True)])
def test_only_a_field_at_the_end_may_be_new(fields, is_break):
    def described(names):
        made = dataclasses.make_dataclass("Made", [(name, int, 0) for name in names], kw_only=True)
        made.__module__ = "optimum_gen"
        return interface.describe(made)

    assert bool(list(breaks(described("ab"), described(fields)))) == is_break
    assert bool(list(breaks(dict.fromkeys("ab"), dict.fromkeys(fields), ordered=True))) == is_break
