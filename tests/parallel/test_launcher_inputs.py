"""What the launcher decides before it starts a process."""

import importlib.util
import shlex
import subprocess
import sys

import pytest

from optimum_gen.cli.spawn import parse_job
from optimum_gen.errors import InputError
from optimum_gen.parallel.launch import commands, environment, hardware
from optimum_gen.parallel.launch.hostfile import read_hostfile
from optimum_gen.parallel.launch.job import Job

HOSTS = "node-1 slots=8\nme@10.0.0.2 slots=4\n"


@pytest.mark.parametrize(
    "content",
    [
        HOSTS.encode(),
        HOSTS.rstrip().encode(),
        HOSTS.replace("\n", "\r\n").encode("utf-8-sig"),
        HOSTS.encode("utf-16"),
        "# Größe\n\n  node-1\tslots = 8  # first\n \nme@10.0.0.2 slots=4 max_slots=8\n".encode(),
    ],
)
def test_hostfile_is_read_however_it_was_saved(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    assert list(read_hostfile(str(tmp_path / "hosts")).items()) == [("node-1", 8), ("me@10.0.0.2", 4)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# none\n", "lists no hosts"),
        ("a slots=1\nb\n", "line 2: expected `HOST slots=N`.*'b'"),
        ("a slots=1.5\n", "line 1: expected"),
        ("-oOption slots=1\n", "line 1: expected"),
        pytest.param(f"a slots={'9' * 5000}\n", "more than 1024 slots", id="huge"),
        ("a slots=0\n", "a has no slots"),
        ("a slots=1\n\nA slots=2\n", "line 3: A is already listed on line 1"),
    ],
)
def test_bad_hostfile_names_the_line(tmp_path, content, message):
    (tmp_path / "hosts").write_text(content)
    with pytest.raises(InputError, match=message):
        read_hostfile(str(tmp_path / "hosts"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--use_mpi", "--use_deepspeed", __file__], "give one of them"),
        (["--hostfile", "hosts", __file__], "--hostfile needs --use_deepspeed"),
        (["--use_deepspeed", "--hostfile", "/no/hosts", __file__], "Cannot read hostfile /no/hosts"),
        (["--world_size", "0", __file__], "at least 1"),
        (["--world-size", "9" * 30, __file__], "at most 1024"),
        (["--use-mpi", "--use-deep", __file__], "give one of them"),
        (["--num_gpus", "2", __file__], "Use --world_size"),
        (["--master_port", "70000", __file__], "between 1 and 65535"),
        (["--world_size", "2"], "name a script"),
        (["absent.py"], "cannot find the script absent.py"),
        (["-m", "absent.module"], "cannot find the module absent.module"),
    ],
)
def test_bad_flags_get_one_message(arguments, message):
    with pytest.raises(InputError, match=message):
        parse_job(arguments)


@pytest.mark.parametrize(
    ("given", "program"),
    [
        ([__file__, "--", "--use", "--world_size", "5"], [__file__, "--", "--use", "--world_size", "5"]),
        (["--", __file__], [__file__]),
        (["generate", "--help"], ["-m", "optimum_gen", "generate", "--help"]),
        (["-m", "json.tool", "-h"], ["-m", "json.tool", "-h"]),
    ],
)
def test_everything_after_the_script_is_the_scripts(given, program):
    job = parse_job(["--world_size=2", "--master_port", "1234", "--use_mpi", *given])
    assert job == Job("mpi", {"localhost": 2}, program, 1234)


def test_missing_launchers_are_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="needs mpirun"):
        commands.check_installed(Job("mpi", {"localhost": 2}, []))
    with pytest.raises(InputError, match="pip install 'deepspeed>="):
        commands.check_installed(Job("deepspeed", {"localhost": 2}, []))


@pytest.mark.parametrize(
    ("usable", "binding"),
    [(80, "--bind-to core --map-by slot:PE=10"), (16, "--oversubscribe --bind-to none")],
)
def test_mpi_binds_ranks_only_on_a_whole_machine(monkeypatch, usable, binding):
    monkeypatch.setattr(commands, "all_cores", lambda: 80)
    monkeypatch.setattr(commands, "usable_cores", lambda: usable)
    command = commands.launcher_command(Job("mpi", {"localhost": 8}, []))
    assert command == ["mpirun", "-n", "8", *binding.split(), "--allow-run-as-root", sys.executable, "-u"]


def test_announcement_is_quoted_and_hides_secrets():
    line = commands.announcement(["run.py", "--token", "s1", "--api_key=s2", "--tokenizer", "$(x) 'y'", "--tok", "s3"])
    prefix, _, command = line.partition(" = ")
    assert prefix == "DistributedRunner run(): command"
    expected = ["run.py", "--token", "HIDDEN", "--api_key=HIDDEN", "--tokenizer", "$(x) 'y'", "--tok", "HIDDEN"]
    assert shlex.split(command) == expected
    assert "s4" not in commands.announcement(["--api-k", "s4", "--hf-token=s4"])


@pytest.mark.parametrize(
    "settings", ["pretrained=m,token={},think_end_token=x", "token={}", "--model_args=token={}", '{{"token": "{}"}}']
)
def test_announcement_hides_a_token_among_the_harness_settings(settings):
    line = commands.announcement(["eval", settings.format("hf_secret")])
    assert shlex.split(line)[-1] == settings.format("HIDDEN")


@pytest.mark.parametrize(("flags", "device"), [("-d cpu", "cpu"), ("--device hpu -d data", "hpu"), ("-d data", None)])
def test_the_short_device_flag_counts(flags, device):
    assert hardware.requested_device(["run.py", *flags.split()]) == device


def test_deepspeed_env_file_is_carried_to_other_hosts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UNRELATED", "1")
    (tmp_path / ".deepspeed_env").write_text('# a=b\n\nMY_LOGS="/var/my logs"\n')
    carried = environment.carried_to_other_hosts()
    assert carried["MY_LOGS"] == "/var/my logs"
    assert not {"UNRELATED", "# a"} & carried.keys()


@pytest.mark.parametrize(("cards", "device"), [(2, "cuda"), (0, "cpu"), (None, "cpu")])
def test_cuda_is_chosen_only_if_torch_sees_cards(monkeypatch, cards, device):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(hardware.shutil, "which", lambda name: name)
    monkeypatch.setattr(hardware, "_count_cards", lambda device: cards)
    assert hardware.choose_device(["run.py"], ranks=2) == device


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "optimum_gen", "spawn", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "--use_deepspeed" in run.stdout
    assert "argparse" in imported
    assert not imported & {"torch", "deepspeed", "transformers"}
