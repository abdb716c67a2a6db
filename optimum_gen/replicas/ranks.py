"""A replica's ranks. The first is Ray's process, and the others are its children, so they live and die as one."""

import os
import pickle
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable
from typing import NoReturn

from optimum_gen.engine.collector import collecting_seldom
from optimum_gen.errors import GenerationError
from optimum_gen.options import Options
from optimum_gen.parallel.meeting import JOB_VARIABLE
from optimum_gen.replicas.loader import Loader
from optimum_gen.replicas.replica import portable

Die = Callable[[BaseException], NoReturn]


def start_others(ranks: int, loader: Loader, options: Options, die: Die) -> None:
    """Makes this process rank 0."""
    os.environ.update({"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(ranks), "LOCAL_SIZE": str(ranks)})
    os.environ[JOB_VARIABLE] = uuid.uuid4().hex
    for rank in range(1, ranks):
        variables = {"RANK": str(rank), "LOCAL_RANK": str(rank), "PYTHONPATH": os.pathsep.join(sys.path)}
        child = subprocess.Popen(
            [sys.executable, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | variables
        )
        assert child.stdin is not None
        pickle.dump((loader, options), child.stdin)
        child.stdin.flush()
        threading.Thread(target=_watch, args=(child, rank, die), daemon=True).start()


def _watch(child: "subprocess.Popen[bytes]", rank: int, die: Die) -> None:
    assert child.stdout is not None
    try:
        error = pickle.load(child.stdout)
    except (EOFError, pickle.UnpicklingError):
        error = GenerationError(f"Rank {rank} ended with status {child.wait()}.")
    die(error)


@collecting_seldom()
def _follow() -> None:
    """Standard output carries the error that ends this rank. Standard input closes when rank 0 has ended."""
    with os.fdopen(os.dup(1), "wb") as last_words:
        os.dup2(2, 1)
        try:
            loader, options = pickle.load(sys.stdin.buffer)
            threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
            run = loader.open(options)
            run.group.share(None)  # rank 0's word that the weights are needed
            loader.build(run).follow()
        except BaseException as error:
            pickle.dump(portable(error), last_words)
            last_words.flush()
            # Rank 0 must report this error, and not that it lost a peer.
            threading.Event().wait()


if __name__ == "__main__":
    _follow()
