"""A rank without torch. Each argument is the Python code of one rank; it runs once all ranks are up."""

import os
import signal
import sys
import time
from pathlib import Path


def say(text):
    os.write(1, f"{text}\n".encode())


def on_sigterm(action):
    signal.signal(signal.SIGTERM, lambda *_: action())


def idle():
    Path(f"idle-{rank}").touch()
    time.sleep(100)


def await_idle(other):
    while not Path(f"idle-{other}").exists():
        time.sleep(0.01)


rank = int(os.environ["RANK"])
Path(f"up-{rank}").touch()
while len(list(Path().glob("up-*"))) < int(os.environ["WORLD_SIZE"]):
    time.sleep(0.01)
exec(sys.argv[1 + rank])
