"""Each recipe of optimum-habana's README runs, or is refused with what to use and is named in the manual."""

import re
import shlex
from pathlib import Path

import pytest
from cli.recipes import RECIPES, runnable
from standin.child import Launch

from optimum_gen.cli import model_flags
from optimum_gen.cli.commands import parser_of
from optimum_gen.cli.main import run
from optimum_gen.fp8.config import read_config
from support.checkpoints import ROOT

CASES = Path(__file__).with_name("recipe_cases.py")
LAZY_RANKS = {"ranks": 2, "PT_HPU_LAZY_MODE": 1, "PT_HPU_ENABLE_LAZY_COLLECTIVES": "true"}
LAUNCHES = {
    Launch("one-card", CASES, timeout=900, PT_HPU_LAZY_MODE=1): runnable(False),
    Launch("two-cards", CASES, timeout=900, **LAZY_RANKS): runnable(True),
    Launch("compiled", CASES, ranks=2, PT_HPU_LAZY_MODE=0, PT_ENABLE_INT64_SUPPORT=1): runnable(True, compiled=True),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_accepted_at_its_full_size_or_refused_by_name(name, capsys):
    for recipe in RECIPES[name]:
        arguments = shlex.split(f"--model_name_or_path model {recipe.flags}")
        if recipe.instead:
            assert run(recipe.script, arguments) == 2
            flag, advice = re.fullmatch(r"error: (--\w+) is not supported. (.*)\n", capsys.readouterr().err).groups()
            assert recipe.instead in advice
            assert f"`{flag}`" in (ROOT / "docs/start/migrating.md").read_text()
        else:
            options = model_flags.read_options(parser_of(f"{recipe.script}.py").parse_args(arguments))
            assert options.asks_for_graphs
            assert any(name in names for names in LAUNCHES.values())
        if recipe.quant_config:
            assert read_config(recipe.quant_config).measures == ("measure" in recipe.quant_config)


@pytest.mark.parametrize(
    ("launch", "case"), [launch.case(CASES.stem, name) for launch, names in LAUNCHES.items() for name in names]
)
def test_a_recipe_runs_on_the_stand_in(launch, case):
    launch.check(case)
