"""The reference pages agree with the code."""

import dataclasses
import re
import runpy

import pytest

import optimum_gen
from optimum_gen import Generator, SamplingParams
from optimum_gen.keywords.declaring import declared
from optimum_gen.models import _wrappers
from optimum_gen.options import Options
from optimum_gen.server.routes import ROUTES
from optimum_gen.text.formats import FORMATS
from support.checkpoints import ROOT

SCRIPT = "scripts/manual/update_tables.py"
REFERENCE = ROOT / "docs" / "reference"
PAGES = {path.name: path.read_text(encoding="utf-8") for path in REFERENCE.glob("*.md")}
RESULTS = [getattr(optimum_gen, name) for name in ("Completion", "Score", "Reply", "Delta", "ToolCall")]
# The commands call these. They are no part of the API.
INTERNAL_METHODS = {"from_startup", "warm_up_for", "as_finished", "complete", "steps"}
NAMES = {
    "python.md": [
        *optimum_gen.__all__,
        *declared(Options),
        *declared(SamplingParams),
        *(name for name in vars(Generator) if not name.startswith("_") and name not in INTERNAL_METHODS),
        *(field.name for result in RESULTS for field in dataclasses.fields(result)),
    ],
    "http.md": list(ROUTES),
    "models.md": [*FORMATS, *_wrappers.MODEL_TYPES],
    "files.md": [path.stem for path in (ROOT / "quantization_config").glob("*.json")],
}


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / SCRIPT))


def test_no_table_is_stale(script):
    stale = [name for name, text in PAGES.items() if script["refreshed"](text) != text]
    assert not stale, f"Run `.venv/bin/python {SCRIPT}`, and commit what it changes."


def test_every_table_has_one_place(script):
    places = [place[2] for text in PAGES.values() for place in script["PLACE"].finditer(text)]
    assert sorted(places) == sorted(script["TABLES"])


@pytest.mark.parametrize("page", NAMES)
def test_the_page_mentions_every_name(page):
    code = " ".join(re.findall(r"`([^`\n]+)`", PAGES[page]))
    assert [name for name in NAMES[page] if not re.search(rf"(?<![\w/]){re.escape(name)}(?![\w/])", code)] == []
