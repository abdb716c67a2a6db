"""A user's script, in which every rank calls the harness."""

import argparse
import json
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

from optimum_gen.evaluation import OptimumGenLM

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("folder")
parser.add_argument("tasks", nargs="+")
parser.add_argument("--device")
args = parser.parse_args()

lm = OptimumGenLM(args.model, device=args.device, batch_size=2, parallel_strategy="tp")
manager = TaskManager(include_path=args.folder, include_defaults=False)
results = lm_eval.simple_evaluate(model=lm, tasks=args.tasks, task_manager=manager, use_cache="cache")
if lm.worker.group.rank == 0:
    Path("out.json").write_text(json.dumps(results, default=str))
