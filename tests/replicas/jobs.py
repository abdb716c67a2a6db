"""One sampled job, and the processes that a run of it has."""

import contextlib
import ipaddress
import json

import psutil
from server.running import wait_until

from optimum_gen.parallel.launch.processes import is_running

FAULTY = ("-m", "replicas.faults")


class Job:
    STATUS = 3  # one of its prompts is too long

    def __init__(self, folder):
        self.folder, self.prompts, self.output = folder, folder / "prompts.jsonl", folder / "results.jsonl"

    def command(self, *flags):
        files = [self.folder, "--prompt_file", self.prompts, "--output_file", self.output]
        shapes = ["--max_new_tokens", 10, "--max_length", 64, "--batch_size", 2]
        plain = "--no-use_hpu_graphs"  # a later --use_hpu_graphs wins
        return ["generate", *map(str, [*files, "--do_sample", plain, *shapes, *flags])]

    def results(self):
        return self.output.read_text()

    def finished(self):
        """How many results are in the file or its journal."""
        early = self.output.with_name("results.jsonl.pending").read_text().splitlines()[1:]
        return len({*range(len(self.results().splitlines())), *(json.loads(line)["index"] for line in early)})

    def seen(self):
        return [json.loads(text) for file in self.folder.glob("seen-*") if (text := file.read_text())]


def family_of(pid):
    """The descendants, once it is known that they speak only on loopback."""
    processes, addresses = psutil.Process(pid).children(recursive=True), set()
    for process in [psutil.Process(pid), *processes]:
        with contextlib.suppress(psutil.NoSuchProcess):
            addresses |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
            assert not any(word.endswith("/dashboard.py") for word in process.cmdline()[:3])
    assert {"raylet", "gcs_server"} <= {process.name() for process in processes}
    assert addresses and all(ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback for each in addresses)
    return processes


def await_end(processes):
    wait_until(lambda: not any(is_running(process.pid) for process in processes), "Ray's processes to end")
