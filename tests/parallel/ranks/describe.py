"""Writes down what a rank was given. With MEET set, it first joins the others as a foreign script would."""

import json
import os
import sys
from pathlib import Path

import psutil

seen = {"arguments": sys.argv[1:], "variables": dict(os.environ), "python": sys.executable, "path": sys.path[0]}
if os.environ.get("OPTIMUM_GEN_TEST_MEET"):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    own_line = [psutil.Process(), *psutil.Process().parents()]
    of_this_job = [each for each in own_line if "optimum_gen.parallel.launch" in " ".join(each.cmdline())]
    sockets = [socket for process in of_this_job for socket in process.net_connections()]
    seen["listening"] = [socket.laddr for socket in sockets if socket.status == psutil.CONN_LISTEN]
    dist.barrier()
    dist.destroy_process_group()
Path(f"rank-{os.environ.get('RANK')}.json").write_text(json.dumps(seen))
