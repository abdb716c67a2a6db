"""The variables of Slurm and of the MPI launchers."""

import os
from unittest import mock

import pytest

from optimum_gen.parallel.placement import Placement, read_placement

BATCH = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=4 SLURM_NNODES=2"
STEP = f"{BATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2"
MVAPICH = "MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1 MV2_COMM_WORLD_LOCAL_SIZE=2"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (BATCH, Placement()),
        (f"{BATCH} SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=4", Placement()),
        (f"{STEP} SLURM_PTY_PORT=4000", Placement()),
        (f"{STEP} SLURM_STEP_NUM_TASKS=1", Placement()),
        (f"{STEP} SLURM_PROCID=3 WORLD_SIZE=1", Placement()),
        (STEP, Placement(0, 4, 0, False)),
        (f"{STEP} SLURM_PROCID=3 SLURM_LOCALID=1 WORLD_SIZE=4", Placement(3, 4, 1, False)),
        (f"{STEP} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1", Placement(0, 2, 0, True)),
        ("SLURM_PROCID=1 SLURM_NTASKS=2", Placement(1, 2, 1, False)),
        (f"{STEP} SLURM_PROCID=3 SLURM_LOCALID=1 PMI_RANK=3 PMI_SIZE=4", Placement(3, 4, 1, False)),
        (f"{STEP} SLURM_STEP_NUM_NODES=1 RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_SIZE=4", Placement(5, 8, 1, False)),
        (f"{STEP} PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", Placement(1, 2, 1, True)),
        (f"{BATCH} {MVAPICH}", Placement(3, 4, 1, False)),
    ],
)
def test_placement(variables, expected):
    with mock.patch.dict(os.environ, dict(pair.split("=") for pair in variables.split()), clear=True):
        assert read_placement() == read_placement() == expected
        assert os.environ.get("WORLD_SIZE", "1") == str(expected.size)  # which torch reads
