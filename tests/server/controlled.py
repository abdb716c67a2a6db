"""`optimum-gen serve`, with an engine that a test holds still or breaks by putting files in CONTROL_FOLDER."""

import os
import sys
import time
from pathlib import Path

from optimum_gen.cli.main import main
from optimum_gen.engine.core import EngineCore
from optimum_gen.errors import InputError

FOLDER = Path(os.environ["CONTROL_FOLDER"])
real_submit, real_step, real_warm_up = EngineCore.submit, EngineCore.step, EngineCore.warm_up


def submit(engine, request_id, request):
    if (FOLDER / "refuse").exists() and len(request.prompt.token_ids) == 3:
        raise InputError("It could never fit.")
    real_submit(engine, request_id, request)


def warm_up(engine, *arguments, **keywords):
    while (FOLDER / "hold").exists():
        time.sleep(0.05)
    real_warm_up(engine, *arguments, **keywords)


def step(engine):
    """While held, requests get their slots and first tokens, and go no further."""
    if engine.scheduler.idle:
        return real_step(engine)
    if (FOLDER / "break").exists():
        raise RuntimeError("the device fell over")
    running = engine.scheduler.running
    admits = engine.scheduler.waiting and len(running) < engine.scheduler.shapes.max_rows
    is_held = engine.decoder.group.share((FOLDER / "hold").exists())
    if is_held and not admits and not any(request.prefill_span() for request in running):
        time.sleep(0.02)
        return []
    return real_step(engine)


EngineCore.submit, EngineCore.step, EngineCore.warm_up = submit, step, warm_up
sys.exit(main(["serve", *sys.argv[1:]]))
