"""`optimum-gen` in float32, with replicas that a test watches, holds and kills through files in the model's folder.

hold       Once a replica has finished three requests, it stands still and writes `held`.
kill-R     The first rank R that makes a text's sixth token removes this file, and is killed.
resumed-R  Written by a rank R that goes on with a text that another began.
seen-PID   What a rank can see, and the graphs that it had at its first step and its latest.
"""

import contextlib
import dataclasses
import json
import os
import signal
import sys
import time
from pathlib import Path

from optimum_gen.cli import model_flags

POISON = [9, 9, 9]  # a prompt that kills whoever reads it
real_start = model_flags.start


def start(args, options):
    startup = real_start(args, dataclasses.replace(options, dtype="float32"))

    from optimum_gen.engine.core import EngineCore  # it imports torch, which must wait for the device

    real_step, real_submit = EngineCore.step, EngineCore.submit
    folder, rank, finished = Path(args.model), startup.group.rank, []
    seen = {"rank": rank, "ranks": startup.group.size, "cores": sorted(os.sched_getaffinity(0))}
    seen |= {"cards": os.environ.get("HABANA_VISIBLE_MODULES"), "device": startup.device.name}
    if startup.device.name == "hpu":
        from gaudi_standin.acquiring import own_module

        assert str(own_module()) == seen["cards"].split(",")[rank], "this rank has another's card"
    seen |= {"node": os.environ.get("NODE_NAME"), "has_assistant": startup.assistant is not None}

    def step(engine):
        seen.setdefault("warm", engine.stats().graphs_built)
        states = dict(engine._states)
        outputs = real_step(engine)
        seen.update(graphs=engine.stats().graphs_built)
        (folder / f"seen-{os.getpid()}").write_text(json.dumps(seen))
        for state in (states[output.id] for output in outputs):
            if state.prompt == POISON:
                os.kill(os.getpid(), signal.SIGKILL)
            if len(state.token_ids) >= 6 and not state.finished:
                with contextlib.suppress(FileNotFoundError):
                    (folder / f"kill-{rank}").unlink()
                    time.sleep(1)  # for the earlier tokens to reach the driver
                    os.kill(os.getpid(), signal.SIGKILL)
        while len(finished) >= 3 and (folder / "hold").exists():
            (folder / "held").touch()
            time.sleep(0.05)
        finished.extend(output for output in outputs if output.is_last)
        return outputs

    def submit(engine, request_id, request):
        if getattr(request.task, "resume_tokens", ()):
            (folder / f"resumed-{rank}").touch()
        real_submit(engine, request_id, request)

    EngineCore.step, EngineCore.submit = step, submit
    return startup


if __name__ == "__main__":
    from replicas import faults

    from optimum_gen.cli.main import main

    model_flags.start = faults.start
    sys.exit(main(sys.argv[1:]))
