"""How a batch job's memory and time grow from 1,000 to 10,000 prompts.

Each size is one `optimum-gen generate --prompt_file` process, on a tiny random Llama so that the job's own costs
show. Memory is the process's peak resident size. Time is what the job's throughput line covers: tokenizing,
generating and writing, and not starting up.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SMALL, LARGE = 1_000, 10_000
NEW_TOKENS = 4
BATCH_SIZE = 16
# In a process of its own, since a child's peak memory starts at its parent's.
SAVE_MODEL = """
import sys
from transformers import AutoTokenizer
from optimum_gen.diagnostics.tiny import tiny_model

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
tokenizer.save_pretrained(sys.argv[2])
tiny_model("llama", vocab_size=len(tokenizer), hidden_size=32, num_attention_heads=2).save_pretrained(sys.argv[2])
"""


def run_job(folder: Path, count: int) -> tuple[float, float]:
    """Peak megabytes, and seconds."""
    prompts, log = folder / f"{count}.txt", folder / f"{count}.log"
    with prompts.open("w") as file:
        file.writelines(f"Letter {number:05} says{' that all is well,' * (number % 8)}\n" for number in range(count))
    command = [sys.executable, "-m", "optimum_gen", "generate", str(folder / "model"), "--device", "cpu"]
    command += ["--prompt_file", str(prompts), "--output_file", str(folder / f"{count}.jsonl"), "--ignore_eos"]
    command += ["--max_new_tokens", str(NEW_TOKENS), "--batch_size", str(BATCH_SIZE), "--no-use_hpu_graphs"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        usage = os.wait4(process.pid, 0)[2]
    throughput = re.search(r"= (\S+) tokens/second", log.read_text())
    if throughput is None:
        raise RuntimeError(f"The job failed:\n{log.read_text()}")
    return usage.ru_maxrss / 1024, count * NEW_TOKENS / float(throughput[1])


def measure(model: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        subprocess.run([sys.executable, "-c", SAVE_MODEL, model, f"{name}/model"], check=True, capture_output=True)
        (small_memory, small_time), (large_memory, large_time) = (run_job(Path(name), n) for n in (SMALL, LARGE))
    return {
        f"peak MB at {SMALL} prompts": small_memory,
        f"peak MB at {LARGE} prompts": large_memory,
        "memory, large over small": large_memory / small_memory,
        f"seconds at {SMALL} prompts": small_time,
        f"seconds at {LARGE} prompts": large_time,
        "time per prompt, large over small": (large_time / LARGE) / (small_time / SMALL),
    }
