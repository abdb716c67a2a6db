"""One declaration gives an option its checks, its flag, its request field and its record field."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from optimum_gen import InputError, SamplingParams
from optimum_gen.keywords.declaring import declared
from optimum_gen.options import Options
from optimum_gen.server.settings import Settings

ROOT = Path(__file__).resolve().parents[2]
LAST_LINE = "\n\n    # Not a setting"
NEW_OPTION = '\n    zest: float | None = _sampling(None, "adds zest", least=-2, most=2, fallback=0.5, served=True)'
USE_IT = """
import json, sys, types
from optimum_gen import InputError, params
from optimum_gen.cli import generate, plan, run_lm_eval, sampling_flags
from optimum_gen.jobs.fields import Columns, RecordMaker
from optimum_gen.server.bodies import parse
from optimum_gen.server.errors import ApiError
from optimum_gen.server.protocols.completions import CompletionBody

sys.modules["optimum_gen.evaluation"] = package = types.ModuleType("evaluation")  # spares importing the harness
package.__path__ = ["optimum_gen/evaluation"]
from optimum_gen.evaluation.arguments import sampling_params

def flag(command, *needed):
    def read(value):
        sampling_flags.warn_of_idle(args := command.build_parser().parse_args([*needed, "--zest", str(value)]))
        return sampling_flags.read_params(args, False)
    return read

def request(**fields):
    body = parse(CompletionBody, json.dumps({"prompt": "a", **fields}).encode())
    checkpoint = types.SimpleNamespace(choose=lambda name, given, fallback: fallback)
    return body.params(checkpoint, 1, None, params.SamplingParams())

maker = RecordMaker(None, Columns())
ways = {
    "generate": flag(generate),
    "plan": flag(plan),
    "run_lm_eval": flag(run_lm_eval, "-o", "unused"),
    "request": lambda value: request(zest=value),
    "record": lambda value: maker.make(1, 1, {"prompt": "a", "Zest": str(value)}).params(request()),
    "task": lambda value: sampling_params({"do_sample": True, "zest": value}, [], 1, 0),
}
found = {"unset": [request().zest, params.FALLBACKS["zest"]], "help": generate.build_parser().format_help_all()}
for name, way in ways.items():
    try:
        way(2.5)
    except (InputError, ApiError) as error:
        found[name] = [way(1.5).zest, "zest" in str(error)]
print(json.dumps(found))
"""


def test_one_new_line_gives_every_way_in_the_option(tmp_path):
    shutil.copytree(ROOT / "optimum_gen", tmp_path / "optimum_gen")
    params = tmp_path / "optimum_gen/params.py"
    params.write_text(params.read_text().replace(LAST_LINE, NEW_OPTION + LAST_LINE))
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "200"}
    run = subprocess.run([sys.executable, "-c", USE_IT], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout)
    assert re.search(r"--zest X +adds zest \(default: the checkpoint's, else 0.5\)", found.pop("help"))
    assert found.pop("unset") == [None, 0.5]
    assert found == {way: [1.5, True] for way in ("generate", "plan", "run_lm_eval", "request", "record", "task")}
    assert "for lack of --do_sample: --zest" in run.stderr


@pytest.mark.parametrize("cls", [Options, SamplingParams])
def test_every_declared_bound_holds(cls):
    for name, each in declared(cls).items():
        outside = [
            limit + step for limit, step in ((each.least, -1), (each.above, 0), (each.most, 1)) if limit is not None
        ]
        for value in [*outside, *([True, "1", float("nan")] if outside else [])]:
            with pytest.raises(InputError, match=f"^{name} must be a"):
                cls(**{name: value})
        if each.type is bool:
            with pytest.raises(InputError, match=f"^{name} must be True or False"):
                cls(**{name: "false"})
        if each.least is not None:
            assert getattr(cls(**{name: each.least}), name) == each.least


def test_the_key_stays_out_of_the_settings_text():
    assert "secret" not in repr(Settings(served_model_name="tiny", api_key="secret"))
