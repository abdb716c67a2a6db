"""Real launches. Most use a stand-in for mpirun and ranks without torch, which start in a fraction of a second."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

RANKS = Path(__file__).parent / "ranks"
SPAWN = Path(__file__).parents[2] / "scripts/gaudi_spawn.py"
AWKWARD = ["f(): $(x) \"y\" 'z'", "two\nlines", "", ":", "${local_rank}", "%n %h", "--", "é\\", "--world_size"]
TWO_HOSTS = "127.0.0.1 slots=1\n127.0.0.2 slots=1\n"
MARK = "OPTIMUM_GEN_TEST_LAUNCH"


class Launch:
    def __init__(self, folder, arguments, variables):
        self.folder = folder
        base = {name: value for name, value in os.environ.items() if name not in ("OMP_NUM_THREADS", "DS_ACCELERATOR")}
        variables = base | {"PATH": f"{RANKS / 'bin'}:/usr/bin:/bin", MARK: str(folder)} | variables
        with open(folder / "stdout", "w") as stdout, open(folder / "stderr", "w") as stderr:
            command = [sys.executable, SPAWN, *arguments]
            self.process = subprocess.Popen(command, cwd=folder, env=variables, stdout=stdout, stderr=stderr)

    def wait(self, seconds=120):
        """The exit status, once it is certain that nothing was left running."""
        status = self.process.wait(seconds)
        self.stdout, self.stderr = ((self.folder / name).read_text() for name in ("stdout", "stderr"))
        self.last_line = self.stderr.rstrip().rpartition("\n")[2]
        assert not self.processes()
        return status

    def until(self, *files):
        wait_for(lambda: all((self.folder / name).exists() for name in files), seconds=120)
        return self

    def processes(self):
        marked = psutil.process_iter(["environ"])
        return [each for each in marked if (each.info["environ"] or {}).get(MARK) == str(self.folder)]

    def seen_by(self, rank):
        return json.loads((self.folder / f"rank-{rank}.json").read_text())


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def spawn(tmp_path):
    launches = []

    def start(*arguments, **variables):
        launches.append(Launch(tmp_path, arguments, variables))
        return launches[-1]

    yield start
    for process in [each for launch in launches for each in launch.processes()]:
        with contextlib.suppress(psutil.Error):
            process.kill()


@pytest.fixture
def act(spawn):
    """Starts one rank for each piece of code, and returns when all are up."""

    def start(*codes):
        launch = spawn("--use_mpi", "--world_size", str(len(codes)), RANKS / "act.py", *codes)
        return launch.until(*(f"up-{rank}" for rank in range(len(codes))))

    return start


@pytest.fixture
def gaudi(tmp_path):
    """Variables of a machine with two Gaudi cards, whose software no launcher process may load."""
    (tmp_path / "site/habana_frameworks").mkdir(parents=True)
    (tmp_path / "site/habana_frameworks/__init__.py").write_text("import os; os._exit(99)")
    return {"PYTHONPATH": str(tmp_path / "site"), "HABANA_VISIBLE_MODULES": "4,5"}


@pytest.mark.parametrize("launcher", [["--use_deepspeed"], []], ids=["deepspeed", "torchrun"])
def test_foreign_script_gets_exact_arguments_and_meets_on_loopback(spawn, launcher):
    launch = spawn(
        *launcher, "--world_size", "2", RANKS / "describe.py", *AWKWARD, "--device", "cpu",
        OPTIMUM_GEN_TEST_MEET="1", CUDA_VISIBLE_DEVICES="6,7",
    )  # fmt: skip
    assert launch.wait() == 0, launch.stderr
    assert launch.stdout.startswith("DistributedRunner run(): command = ")
    assert "INFO" not in launch.stdout + launch.stderr
    for rank in range(2):
        seen = launch.seen_by(rank)
        assert seen["arguments"] == [*AWKWARD, "--device", "cpu"]
        assert (seen["python"], seen["path"]) == (sys.executable, str(RANKS.resolve()))
        assert seen["variables"]["CUDA_VISIBLE_DEVICES"] == "6,7"
        assert ["127.0.0.1", int(seen["variables"]["MASTER_PORT"])] in seen["listening"]
        assert {address for address, _ in seen["listening"]} == {"127.0.0.1"}


def test_gaudi_ranks_get_their_variables_and_the_users_win(spawn, gaudi):
    launch = spawn("--use_mpi", "--world_size", "2", RANKS / "describe.py", OMP_NUM_THREADS="7", **gaudi)
    assert launch.wait() == 0, launch.stderr
    variables = launch.seen_by(1)["variables"]
    expected = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "OMP_NUM_THREADS": "7", "DS_ACCELERATOR": "hpu"}
    assert {name: variables[name] for name in expected} == expected
    assert variables["PT_HPU_ENABLE_LAZY_COLLECTIVES"] == "true"
    assert not {"PT_HPU_AUTOLOAD", "TORCH_DEVICE_BACKEND_AUTOLOAD"} & variables.keys()


def test_more_ranks_than_cards_are_refused_unless_they_use_the_cpu(spawn, gaudi):
    arguments = ["--use_mpi", "--world_size", "3", RANKS / "describe.py"]
    launch = spawn(*arguments, **gaudi)
    assert launch.wait() == 2
    assert launch.stderr.startswith("error: 3 ranks need a card each, but the number of hpu cards is 2")
    launch = spawn(*arguments, "--device=cpu", **gaudi)
    assert launch.wait() == 0, launch.stderr
    variables = launch.seen_by(2)["variables"]
    assert (variables["DS_ACCELERATOR"], variables["PT_HPU_AUTOLOAD"]) == ("cpu", "0")


def test_one_rank_runs_without_a_launcher(spawn):
    launch = spawn(RANKS / "describe.py", *AWKWARD, WORLD_SIZE="8")
    assert launch.wait() == 0
    assert launch.seen_by(None)["arguments"] == AWKWARD
    assert "WORLD_SIZE" not in launch.seen_by(None)["variables"]


def test_taken_port_gets_one_message(spawn):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        launch = spawn("--world_size", "2", "--master_port", str(port), RANKS / "describe.py")
        assert launch.wait() == 2
    assert launch.stderr == f"error: port {port} is already in use; choose another with --master_port\n"


def test_hostfile_carries_arguments_variables_output_and_faults(spawn, tmp_path):
    (tmp_path / "hosts").write_text(TWO_HOSTS)
    carried = {"QUANT_CONFIG": "a b/$c.json", "PT_HPU_LAZY_MODE": "1", "HF_TOKEN": "x\"'y", "PYTHONPATH": "/my code"}
    (tmp_path / ".deepspeed_env").write_text("LOGS=/x$ONLY_HERE/$(echo $HF_TOKEN)\nPLAIN='$a'\n")
    describe = f"exec(Path({str(RANKS / 'describe.py')!r}).read_text()); say(f'hello from {{rank}}'); "
    codes = [describe + "idle()", describe + "await_idle(0); 1 / 0"]
    arguments = ["--use_deepspeed", "--hostfile", "hosts", RANKS / "act.py", *codes, *AWKWARD]
    launch = spawn(*arguments, **carried, ONLY_HERE="/launcher")
    assert launch.wait() == 1
    assert launch.last_line == "error: rank 1 raised ZeroDivisionError: division by zero"
    assert {"hello from 0", "hello from 1"} <= set(launch.stdout.splitlines())
    for rank in range(2):
        seen = launch.seen_by(rank)
        assert seen["arguments"] == codes + AWKWARD
        assert (seen["variables"]["LOGS"], seen["variables"]["PLAIN"]) == (f"/x/{carried['HF_TOKEN']}", "$a")
        assert {name: seen["variables"][name] for name in carried} == carried
        assert (seen["variables"]["WORLD_SIZE"], seen["variables"]["LOCAL_RANK"]) == ("2", "0")
    [secret] = {launch.seen_by(rank)["variables"]["OPTIMUM_GEN_JOB_SECRET"] for rank in range(2)}
    assert len(secret) == 64 and secret not in launch.stdout


def test_unreachable_host_is_named(spawn, tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 slots=1\nunreachable slots=1\n")
    launch = spawn("--use_deepspeed", "--hostfile", "hosts", RANKS / "describe.py")
    assert launch.wait(15) == 2
    assert launch.last_line.startswith("error: cannot start on unreachable")


@pytest.mark.parametrize(
    ("code", "status", "cause"),
    [
        ("raise KeyError('k')", 1, "raised KeyError: 'k'"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "was killed by SIGKILL"),
        ("os.kill(os.getppid(), signal.SIGKILL); idle()", 137, "was killed"),
        ("os._exit(5)", 5, "exited with status 5"),
        ("import threading; threading.Thread(target=idle).start(); sys.exit('why')", 1, "exited with status 1"),
    ],
)
def test_failing_rank_ends_the_job_and_is_named_last(act, code, status, cause):
    detached_child = "import subprocess; subprocess.run('setsid sleep 100 &', shell=True); idle()"
    launch = act(detached_child, f"await_idle(0); {code}")
    assert launch.wait(15) == status
    assert launch.last_line.startswith(f"error: rank 1 {cause}")


def test_cause_is_named_even_if_a_peer_complains_first(act):
    launch = act("raise RuntimeError('Connection closed by peer [127.0.0.1]:1')", "time.sleep(0.5); int('x')")
    assert launch.wait(15) == 1
    assert launch.last_line.startswith("error: rank 1 raised ValueError")
    assert launch.stderr.count("Traceback") == 1
    assert "act.py" in launch.stderr
    assert "runpy" not in launch.stderr


def test_rank_that_ignores_sigterm_is_killed(act):
    launch = act("on_sigterm(lambda: say('staying')); idle()", "await_idle(0); 1 / 0")
    assert launch.wait(15) == 1
    assert "staying" in launch.stdout


def test_rank_that_exits_0_during_a_collective_is_the_cause(act):
    meet = "import torch, torch.distributed as dist; dist.init_process_group('gloo'); "
    launch = act(meet + "Path('met').touch(); dist.all_reduce(torch.ones(1))", meet + "time.sleep(0.3)")
    assert launch.until("met").wait(15) == 1
    assert launch.stderr.endswith("error: rank 1 exited early with status 0, while rank 0 still needed it\n")
    assert "Traceback" not in launch.stderr


def test_rank_that_exits_0_before_joining_is_the_cause(act):
    launch = act("import torch.distributed as dist; Path('met').touch(); dist.init_process_group('gloo')", "pass")
    assert launch.until("met").wait(15) == 1
    assert launch.last_line == "error: rank 1 exited early with status 0, while rank 0 waited in init_process_group"


def test_script_with_a_port_of_its_own_is_told_the_flag(act):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        code = f"os.environ['MASTER_PORT'] = '{port}'; import torch.distributed as d; d.init_process_group('gloo')"
        launch = act(code, "pass")
        assert launch.wait() == 2
    assert launch.last_line.endswith(f"pass --master_port {port}")


def test_rank_0_may_finish_long_after_the_others(act):
    launch = act("time.sleep(5); say('written')", "print('note', file=sys.stderr)")
    assert launch.wait() == 0
    assert (launch.stdout.splitlines()[-1], launch.stderr) == ("written", "note\n")


REFUSE = "print('error: no such model', file=sys.stderr); sys.exit(2)"


@pytest.mark.parametrize(
    ("codes", "stderr"),
    [
        ([f"time.sleep(1.5); {REFUSE}", REFUSE, REFUSE], "error: no such model\n"),
        (["pass", REFUSE], "rank 1 exited with status 2:\nerror: no such model\n"),
        ([REFUSE, "pass"], "error: no such model\nerror: rank 0 exited with status 2\n"),
    ],
)
def test_refusal_is_shown_once(act, codes, stderr):
    launch = act(*codes)
    assert launch.wait(15) == 2
    assert launch.stderr == stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_lets_ranks_finish_their_requests(act, number):
    launch = act("on_sigterm(lambda: (time.sleep(0.5), say('drained'), sys.exit())); idle()", "idle()")
    launch.until("idle-0", "idle-1").process.send_signal(number)
    assert launch.wait(15) == 128 + number
    assert "drained" in launch.stdout
    assert launch.stderr == f"error: the launcher received {number.name} and stopped every rank\n"


def test_second_ctrl_c_does_not_wait(act):
    launch = act("on_sigterm(Path('asked').touch); idle()", "idle()")
    launch.until("idle-0", "idle-1").process.send_signal(signal.SIGINT)
    launch.until("asked").process.send_signal(signal.SIGINT)
    assert launch.wait(5) == 130


@pytest.mark.parametrize("depth", range(6), ids=["supervisor", "guard", "host", "launcher", "mpirun", "keeper"])
def test_nothing_outlives_a_killed_process_of_the_launcher(spawn, tmp_path, depth):
    (scratch := tmp_path / "scratch").mkdir()
    code = "import subprocess; subprocess.run('setsid sleep 100 &', shell=True); idle()"
    launch = spawn("--use_mpi", "--world_size", "2", RANKS / "act.py", code, code, TMPDIR=str(scratch))
    victim = psutil.Process(launch.until("idle-0", "idle-1").process.pid)
    for _ in range(depth):
        victim = victim.children()[0]
    assert list(scratch.iterdir())
    victim.kill()
    assert launch.process.wait(15) != 0
    wait_for(lambda: not launch.processes(), seconds=15)
    assert not list(scratch.iterdir())


def test_a_full_disk_behind_the_launchers_output_gets_one_message(spawn, tmp_path):
    (tmp_path / "stdout").symlink_to("/dev/full")
    launch = spawn("--use_mpi", "--world_size", "2", RANKS / "describe.py", TMPDIR=str(tmp_path))
    assert launch.process.wait(120) == 2
    assert (tmp_path / "stderr").read_text() == "error: Cannot write the output: No space left on device.\n"
    assert not launch.processes()
    assert not list(tmp_path.glob("optimum-gen-*"))


def test_one_rank_under_srun_runs_alone(spawn):
    launch = spawn(RANKS / "describe.py", SLURM_PROCID="1", SLURM_NTASKS="2")
    assert launch.wait() == 0
    assert launch.seen_by(None)["variables"]["WORLD_SIZE"] == "1"
