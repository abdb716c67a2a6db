"""Uses every part of a joined Group, first through DeepSpeed and then on a process group of its own."""

import json
import os
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from optimum_gen.parallel.join import join


def exercise(group, use_deepspeed):
    def doubled_sum(tensor):
        doubled = tensor * 2
        group.all_reduce(doubled)
        return doubled + 1

    own = torch.tensor([group.rank + 1.0])
    total, first = own.clone(), own.clone()
    group.all_reduce(total)
    group.broadcast(first)
    compiled = torch.compile(doubled_sum, fullgraph=True, backend="aot_eager")(own)
    group.barrier()
    busy_before = time.process_time()
    if group.rank == 0:
        time.sleep(1)
    shared = group.share({"from": group.rank})
    return {
        "place": [group.rank, group.size],
        "sum": total.item(),
        "broadcast": first.item(),
        "compiled": compiled.item(),
        "shared": shared,
        "gathered": group.gather({"from": group.rank}),
        "busy_while_idle": time.process_time() - busy_before,
        "same_group_again": join("gloo", use_deepspeed) is group,
    }


group = join("gloo")
seen = {"deepspeed": exercise(group, use_deepspeed=True)}
seen["listening"] = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]
group.close()
group.close()
seen["initialised_after_close"] = dist.is_initialized()

dist.init_process_group("gloo", init_method=Path("meeting").absolute().as_uri(), rank=group.rank, world_size=group.size)
group = join("gloo", use_deepspeed=False)
seen["adopted"] = exercise(group, use_deepspeed=False)
group.close()
seen["adopted_survives_close"] = dist.is_initialized()

join("gloo")  # adopted through DeepSpeed, and left for the exit to close
Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(seen))
