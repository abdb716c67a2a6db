import importlib.util
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from optimum_gen.errors import InputError
from optimum_gen.parallel.group import Group
from optimum_gen.parallel.join import join
from optimum_gen.parallel.placement import Placement, read_placement

RANKS = Path(__file__).parent / "ranks"


@pytest.fixture(autouse=True)
def no_launcher():
    with mock.patch.dict(os.environ):
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
            os.environ.pop(name, None)
        yield


@pytest.fixture(scope="module")
def plain_mpirun(tmp_path_factory):
    """Two ranks with nothing but Open MPI's variables and a port, as without our launcher."""
    folder = tmp_path_factory.mktemp("join")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [RANKS / "bin/mpirun", "-n", "2", "--allow-run-as-root", sys.executable, RANKS / "use_group.py"]
    variables = os.environ | {"MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=240)
    assert "Traceback" not in run.stderr, run.stderr
    return run, [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("way", ["deepspeed", "adopted"])
def test_collectives_give_every_rank_the_same_result(plain_mpirun, way):
    for rank, seen in enumerate(plain_mpirun[1]):
        result = seen[way]
        assert result["place"] == [rank, 2]
        assert (result["sum"], result["broadcast"], result["compiled"]) == (3, 1, 7)
        assert result["shared"] == {"from": 0}
        assert result["gathered"] == [{"from": each} for each in range(result["place"][1])]
        assert result["same_group_again"]


def test_a_rank_waiting_in_share_does_not_spin(plain_mpirun):
    assert plain_mpirun[1][1]["deepspeed"]["busy_while_idle"] < 0.3


def test_close_destroys_only_a_group_that_join_made(plain_mpirun):
    for seen in plain_mpirun[1]:
        assert not seen["initialised_after_close"]
        assert seen["adopted_survives_close"]


def test_joining_leaves_stdout_empty_and_listens_on_loopback_only(plain_mpirun):
    run, ranks = plain_mpirun
    assert run.stdout == ""
    assert {address for seen in ranks for address in seen["listening"]} == {"127.0.0.1"}


@pytest.mark.parametrize("variables", [{}, {"WORLD_SIZE": "0"}, {"WORLD_SIZE": ""}, {"WORLD_SIZE": "1", "RANK": "0"}])
def test_one_process_is_the_group_of_one(variables):
    os.environ.update(variables)
    assert type(join("gloo")) is Group


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, Placement(1, 2, 1, True)),
        ({"RANK": "9", "WORLD_SIZE": "16", "LOCAL_RANK": "1", "LOCAL_SIZE": "8"}, Placement(9, 16, 1, False)),
    ],
)
def test_placement_follows_torchrun_and_deepspeed(variables, expected):
    os.environ.update(variables)
    assert read_placement() == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": "2"}, "RANK is not set"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, "RANK is 2"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE must be a whole number"),
        ({"WORLD_SIZE": "4", "RANK": "3", "LOCAL_SIZE": "2"}, "MASTER_ADDR is not set"),
    ],
)
def test_incomplete_variables_are_refused(variables, message):
    os.environ.update(variables)
    with pytest.raises(InputError, match=message):
        join("gloo")


def test_missing_deepspeed_names_both_ways_out(monkeypatch):
    os.environ.update(WORLD_SIZE="2", RANK="0")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install 'deepspeed.*--parallel_strategy tp"):
        join("gloo")
