"""The output file, stopped at every point at which a kill could leave it."""

import json
from contextlib import closing

import pytest

from optimum_gen import InputError
from optimum_gen.jobs.output import OutputFile, heading
from optimum_gen.jobs.records import Record

RECORDS = [Record(line, f"r{line}", prompt=f"café {line}\u2028") for line in range(1, 6)]
RESULTS = [heading(record) | {"text": "é", "token_ids": [7], "finish_reason": "eos"} for record in RECORDS]
ORDER = [2, 0, 4, 1, 3]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.jsonl"


def run(path, indices, resume=False, records=RECORDS, seed=1):
    """Returns the indices that had to be added."""
    with closing(OutputFile(path, records, {"seed": seed}, resume)) as output:
        output.release()
        missing = [index for index in indices if index not in output]
        for index in missing:
            output.add(index, RESULTS[index])
        if len(output) == len(records):
            output.finish()
    return missing


def stored(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def snapshot(path):
    return {each: each.read_bytes() for each in path.parent.iterdir()}


@pytest.mark.parametrize("done", range(len(ORDER) + 1))
def test_nothing_finished_is_lost_or_redone(path, done):
    run(path, ORDER[:done])
    assert run(path, ORDER, resume=True) == ORDER[done:]
    assert stored(path) == RESULTS
    assert list(path.parent.iterdir()) == [path]


def test_a_last_line_torn_at_any_byte(path):
    run(path, [0, 1])
    data = path.read_bytes()
    for size in range(1, len(data)):
        path.write_bytes(data[:size])
        intact = data[: size + 1].count(b"\n")
        assert run(path, range(5), resume=True) == list(range(intact, 5))
        assert stored(path) == RESULTS


def test_a_torn_journal_and_a_second_kill(path):
    run(path, [2, 4])
    journal = path.with_name("out.jsonl.pending")
    journal.write_bytes(journal.read_bytes()[:-9])
    assert run(path, [2, 3], resume=True) == [3]
    assert run(path, range(5), resume=True) == [0, 1, 4]
    assert stored(path) == RESULTS


@pytest.mark.parametrize(
    ("done", "keywords", "message"),
    [
        ([0], {}, "--resume"),
        ([3], {}, "--resume"),
        ([0, 1], {"resume": True, "records": RECORDS[::-1]}, "other input: its line 1"),
        ([0, 1], {"resume": True, "records": RECORDS[:1]}, "other input: it has more lines"),
        ([0, 3], {"resume": True, "records": RECORDS[:3] + RECORDS[:2]}, "other input: out.jsonl.pending"),
        ([0], {"resume": True, "seed": 2}, "seed 1, and this run has 2"),
    ],
)
def test_refusals_change_nothing(path, done, keywords, message):
    run(path, done)
    before = snapshot(path)
    with pytest.raises(InputError, match=message):
        run(path, [], **keywords)
    assert snapshot(path) == before


@pytest.mark.parametrize("text", ["my notes", json.dumps(heading(RECORDS[0]), ensure_ascii=False)])
def test_someone_elses_line_is_not_taken_for_a_torn_one(path, text):
    path.write_text(text, "utf-8")
    with pytest.raises(InputError, match="other input"):
        run(path, [], resume=True)
    assert snapshot(path) == {path: text.encode()}


def test_deleting_the_file_starts_afresh(path):
    run(path, [0, 3])
    path.unlink()
    assert run(path, ORDER, seed=2) == ORDER


def test_two_jobs_cannot_share_a_file(path):
    with closing(OutputFile(path, RECORDS, {}, resume=False)), pytest.raises(InputError, match="Another job"):
        run(path, [], resume=True)
