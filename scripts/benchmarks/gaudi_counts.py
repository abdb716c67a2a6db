"""Graphs, host syncs and device ops on the Gaudi stand-in, beside optimum-habana. These are counts, not timings.

A two-layer Llama, a prompt of 20, 128 new tokens, --bucket_size 32 --bucket_internal, HPU graphs, and EOS honoured.
optimum-habana runs in the environment that `make .venv-4.55/ready` sets up.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RUNNERS = {
    "optimum_gen": (Path(sys.executable), ROOT / "tests/devices/with_optimum_habana/our_counts.py"),
    "optimum-habana": (ROOT / ".venv-4.55/bin/python", ROOT / "tests/standin/optimum_habana_peer.py"),
}
IMPORTED = ("tests/gaudi_standin", "tests")  # the stand-in, and the tests' support package
COUNTS = ("graphs", "syncs", "cpu_fallbacks", "ops_per_decode_step")


def measure(model: str) -> dict[str, float]:
    from optimum_gen.diagnostics.tiny import tiny_model

    figures: dict[str, float] = {}
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(ROOT / each) for each in IMPORTED)}
    with tempfile.TemporaryDirectory() as folder:
        tiny_model("llama", eos_token_id=130).save_pretrained(folder)
        for attention, flags in (("plain attention", []), ("flash attention", ["--use_flash_attention"])):
            for name, (python, script) in RUNNERS.items():
                if not python.exists():
                    print(f"{name} is left out: `make benchmark` sets it up.", file=sys.stderr)
                    continue
                command = [str(python), str(script), folder, "--prompt_ids", *map(str, range(5, 25)), *flags]
                report = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
                figures[f"{attention}, {name}: new tokens"] = len(report["tokens"])
                figures |= {f"{attention}, {name}: {count.replace('_', ' ')}": report[count] for count in COUNTS}
    return figures
