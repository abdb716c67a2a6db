"""Any changed byte of the weights changes their digest, and no file is read twice."""

import os
import random
import time

import pytest
import torch
from safetensors.torch import save_file

from optimum_gen.jobs import weight_digests
from optimum_gen.jobs.weight_digests import digest_weights
from optimum_gen.loading.checkpoint import Checkpoint

TENSORS = {
    "embedding": torch.ones(300, 1000, dtype=torch.bfloat16),
    "codes": torch.zeros(9, dtype=torch.float8_e4m3fn),
    "scale": torch.tensor(2.0),
    "empty": torch.zeros(0, 4),
}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTIMUM_GEN_CACHE", str(tmp_path / "cache"))
    save_file(TENSORS, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(weight_digests, "SETTLED_SECONDS", -60)


def digest(*files):
    return digest_weights(Checkpoint.from_files(files, files[0]))


def test_any_byte_counts_even_where_size_and_date_are_restored(file, settled):
    status, seen = file.stat(), {digest(file)}
    for back in random.Random(0).sample(range(1, 600_000), 5):
        time.sleep(0.02)  # a step of the file system's clock
        with file.open("r+b") as stream:
            stream.seek(-back, os.SEEK_END)
            stream.write(b"\x01")
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
        seen.add(digest(file))
    assert len(seen) == 6


def test_the_layout_of_the_files_does_not_count(file):
    shards = [file.with_name("first.safetensors"), file.with_name("second.bin")]
    save_file(dict(list(TENSORS.items())[:2]), shards[0])
    torch.save(dict(list(TENSORS.items())[2:]), shards[1])
    assert digest(file) == digest(*shards) == digest_weights(Checkpoint(TENSORS, "the model"))


def test_a_file_is_read_once(file, settled, monkeypatch):
    first = digest(file)
    [note] = file.parent.glob("cache/*/*")
    note.write_text(note.read_text()[:-1])
    assert digest(file) == first  # a damaged note is written again
    monkeypatch.setattr(weight_digests, "_digest_tensors", lambda _: pytest.fail("the file was read again"))
    assert digest(file) == first


def test_a_file_that_was_just_written_is_not_remembered(file, monkeypatch):
    monkeypatch.setattr(weight_digests, "SETTLED_SECONDS", 600)
    digest(file)
    assert not list(file.parent.glob("cache/*/*"))


def test_no_cache_folder_is_needed(file, settled, monkeypatch):
    first = digest(file)
    monkeypatch.setenv("OPTIMUM_GEN_CACHE", str(file))
    assert digest(file) == first
