"""Serves the ranks' store, then runs the launcher in the same process, so that torch is imported once.

Arguments: the listening socket's descriptor (-1 on all hosts but the first), then the launcher's command.
"""

import logging
import os
import runpy
import socket
import subprocess
import sys
import threading

from optimum_gen.parallel import store


def main(descriptor: int, command: list[str]) -> None:
    # The ranks inherit the real stdout; only the launcher's own chatter is moved or dropped.
    sys.stdout = sys.stderr
    logging.disable(logging.WARNING)
    if command[:2] == [sys.executable, "-m"]:
        _served = _serve(descriptor)
        sys.argv = command[2:]
        runpy.run_module(command[2], run_name="__main__", alter_sys=True)
        os._exit(0)  # Unloading torch would add half a second.
    # mpirun need not wait for torch to load: ranks that come early queue at the open socket.
    mpirun = subprocess.Popen(command)
    waiter = threading.Thread(target=lambda: os._exit(mpirun.wait()), daemon=True)
    waiter.start()
    _served = _serve(descriptor)
    waiter.join()


def _serve(descriptor: int) -> object:
    return store.serve(socket.socket(fileno=descriptor)) if descriptor >= 0 else None


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
