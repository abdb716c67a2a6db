import json
import shutil

import pytest
from replicas.jobs import Job

from optimum_gen.cli.main import main
from support.checkpoints import save_tiny


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """A job that has run without replicas."""
    job = Job(tmp_path_factory.mktemp("original"))
    save_tiny(job.folder, num_hidden_layers=1)
    records = [{"prompt": f"Letter {number // 4} of the long series, part {number}."} for number in range(24)]
    records[3] |= {"structured_outputs": {"regex": "[ab]{7}c[ab]{4}"}, "end_strings": ["c"]}
    records[9] |= {"prompt": "x" * 99}  # too long, which only a replica's limit can say
    job.prompts.write_text("".join(json.dumps(record) + "\n" for record in records))
    assert main(job.command("--device", "cpu")) == job.STATUS
    lines = list(map(json.loads, job.results().splitlines()))
    assert len({line.get("text") for line in lines}) > 20 and lines[3]["finish_reason"] == "end_string"
    return job


@pytest.fixture
def job(original, tmp_path):
    shutil.copytree(original.folder, tmp_path / "job", ignore=shutil.ignore_patterns("results*"))
    return Job(tmp_path / "job")
