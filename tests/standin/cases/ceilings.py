"""A case for each line of test_ceilings.py, on the weightless stand-in."""

import functools
import sys
from pathlib import Path

from standin.test_ceilings import CEILINGS

sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "scripts"))
from benchmarks._byte_cases import CASES, by_op


def check(name):
    count, traffic = CASES[name]
    figures, amounts = count(traffic)
    for figure, ceiling in CEILINGS[name].items():
        value = round(figures[figure], 2)
        assert value <= ceiling, f"{figure} rose from {ceiling} to {value}:\n{by_op(amounts)}"
        assert value >= 0.9 * ceiling, f"{figure} fell to {value}. If that is right, lower its ceiling."


def case_every_benchmark_has_a_ceiling():
    assert CASES.keys() == CEILINGS.keys()


globals().update({f"case_{name}": functools.partial(check, name) for name in CEILINGS})
