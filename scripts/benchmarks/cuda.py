"""Speed on an 80 GB GPU, with a model of Llama-3.1-8B's shape, beside transformers' compiled `generate`.

The bandwidth is what a plain sum over device memory reaches.
"""

import sys

import torch

from ._gpu import LLAMA_8B, NEW_TOKENS, PEER, Job, Runner, figures_of, time_runners
from ._timing import best_seconds

OURS = (Job(1), Job(64), Job(1, "pages"), Job(64, "pages"), Job(1, prompt=1920))
RUNNERS = [Runner(LLAMA_8B, jobs) for jobs in (OURS, [Job(1, PEER)], [Job(64, PEER)])]


def measure(model: str) -> dict[str, float]:
    if not torch.cuda.is_available():
        print("This section needs a GPU.", file=sys.stderr)
        return {}
    times, bandwidth = time_runners(RUNNERS), _bandwidth()
    figures = {"bandwidth, TB/s": bandwidth / 1e12}
    for job, seconds in (item for by_job in times for item in by_job.items()):
        figures |= figures_of(str(job), job, seconds)
        figures[f"{job}, step's share of the bandwidth"] = _step_bytes(job) / seconds.step / bandwidth
    return figures


def _bandwidth() -> float:
    block = torch.rand(2**31, device="cuda")
    return block.nbytes / best_seconds({"sum": lambda: block.sum().item()}, rounds=5)["sum"]


def _step_bytes(job: Job) -> int:
    """What a decode step must read: every matrix but the embedding, and the cache at its mean length."""
    width, kv_width = LLAMA_8B["hidden_size"], LLAMA_8B["num_key_value_heads"] * LLAMA_8B["head_dim"]
    layer = width * (2 * width + 2 * kv_width + 3 * LLAMA_8B["intermediate_size"])
    cached = 2 * kv_width * job.rows * (job.prompt + NEW_TOKENS // 2)
    return 2 * (LLAMA_8B["num_hidden_layers"] * (layer + cached) + width * LLAMA_8B["vocab_size"])
