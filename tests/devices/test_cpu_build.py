"""The cache of compiled kernels, with a library of one function in place of the real one."""

import subprocess

import psutil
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

    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("compiled again"))
    assert build.load_library().answer() == 7


def test_the_library_is_compiled_while_other_work_goes_on(cache, monkeypatch):
    with build.building_meanwhile():
        assert any(cache.iterdir()) and not any(cache.glob("*.so"))

    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("compiled again"))
    with build.building_meanwhile():
        assert build.load_library().answer() == 7


def test_a_failure_of_that_work_ends_the_compiler(cache, monkeypatch):
    monkeypatch.setenv("CXX", "sh -c 'sleep 600'")
    before = set(psutil.Process().children())
    with pytest.raises(KeyboardInterrupt), build.building_meanwhile():
        [compiler] = set(psutil.Process().children()) - before
        raise KeyboardInterrupt
    assert not compiler.is_running() and not any(cache.iterdir())


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_failure_of_that_compiler_is_reported_by_the_load(cache, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    with build.building_meanwhile():
        pass
    with pytest.raises(build.BuildError):
        build.load_library()
