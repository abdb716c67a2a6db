"""An operator that is reported to hang stays off until `optimum-gen check` has passed it in time."""

import json
import sys

import pytest

from optimum_gen.cli import check
from optimum_gen.cli.main import main
from optimum_gen.devices.hpu import clearances

CARD = {"device": "GAUDI2", "Gaudi software": "1.24.0", "mode": "lazy, HPU graphs"}
REPORTS = """
import json, sys
run = {{"environment": {card!r}, "results": [], "was_used": {was_used}}}
json.dump({{"runs": [run]}}, open(sys.argv[sys.argv.index("--json") + 1], "w"))
sys.exit({status})
"""


@pytest.fixture
def verdict(tmp_path, monkeypatch):
    """What a check says of the gated operator, if the child that tries it runs this code."""

    def run(code, *flags):
        child = tmp_path / "child"
        child.write_text(f"#!{python}\n{code}")
        child.chmod(0o700)
        monkeypatch.setattr(sys, "executable", str(child))
        assert main(["check", "--device=hpu", "--world_size=1", "--json", str(tmp_path / "report"), *flags]) == 0
        [tried] = json.loads((tmp_path / "report").read_text())["gated_operators"]
        assert tried["cleared"] == (not clearances.uncleared(CARD))
        return tried["obstacle"]

    python = sys.executable
    monkeypatch.setenv("OPTIMUM_GEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    monkeypatch.setattr(clearances, "GATED", (clearances.CLAMPED_EXPERTS,))
    monkeypatch.setattr(check, "_check_in_child", lambda *_: [{"results": [{"passed": True}]}])
    return run


def test_a_child_that_hangs_is_ended_and_clears_nothing(verdict):
    assert "did not finish in 1 s" in verdict("import threading\nthreading.Event().wait()", "--time_limit=1")


@pytest.mark.parametrize(
    ("card", "was_used", "status", "obstacle"),
    [
        (CARD, True, 1, "failed a path"),
        (CARD, False, 0, "no model of this check uses it"),
        (CARD | {"Gaudi software": clearances.UNKNOWN_RELEASE}, True, 0, "release of the Gaudi software is unknown"),
    ],
)
def test_what_else_keeps_it_off(verdict, card, was_used, status, obstacle):
    assert obstacle in verdict(REPORTS.format(card=card, was_used=was_used, status=status))


def test_a_pass_holds_only_for_its_card_release_and_mode(verdict):
    assert verdict(REPORTS.format(card=CARD, was_used=True, status=0)) is None
    for other in ({"device": "GAUDI3"}, {"Gaudi software": "1.24.1"}, {"mode": "eager, hpu_backend"}):
        assert clearances.uncleared(CARD | other) == {clearances.CLAMPED_EXPERTS}
    clearances.revoke(clearances.CLAMPED_EXPERTS, CARD)
    assert clearances.uncleared(CARD) == {clearances.CLAMPED_EXPERTS}
