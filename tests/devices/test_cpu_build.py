"""The cache of compiled kernels, with a library of one function in place of the real one."""

import subprocess

import pytest

from optimum_gen.devices.cpu import build


@pytest.fixture
def cache(tmp_path, monkeypatch):
    sources = tmp_path / "sources"
    sources.mkdir()
    (sources / "library.cpp").write_text('extern "C" __attribute__((visibility("default"))) int answer() { return 7; }')
    monkeypatch.setattr(build, "SOURCES", sources)
    monkeypatch.setenv("OPTIMUM_GEN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


DAMAGES = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "one bit": lambda data: data[:4096] + bytes([data[4096] ^ 1]) + data[4097:],
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_library_is_built_again_and_a_sound_one_is_not(cache, damage, monkeypatch):
    build.load_library()
    [library] = cache.iterdir()
    damaged = DAMAGES[damage](library.read_bytes())
    library.unlink()  # this process has the old file mapped
    library.write_bytes(damaged)

    assert build.load_library().answer() == 7
    [library] = cache.iterdir()
    assert library.read_bytes() != damaged

    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("compiled again"))
    assert build.load_library().answer() == 7
