"""Experts and quantized weights on an 80 GB GPU, in a few layers of Qwen3-30B-A3B's and Llama-3.1-8B's shape."""

import sys

import torch

from ._gpu import HEADS, LLAMA_8B, PEER, Job, Runner, figures_of, time_runners

EXPERTS = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 6,
    "hidden_size": 2048,
    "vocab_size": 151936,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    **HEADS,
    "num_key_value_heads": 4,
}
DENSE = LLAMA_8B | {"num_hidden_layers": 2, "vocab_size": 40960}  # rounding more weights would take minutes
RUNNERS = [
    *(Runner(EXPERTS, jobs) for jobs in ([Job(1), Job(64)], [Job(1, PEER)], [Job(64, PEER)])),
    *(Runner(DENSE, [Job(rows, way)]) for way in ("slots", "int8", "int4") for rows in (1, 64)),
]


def measure(model: str) -> dict[str, float]:
    if not torch.cuda.is_available():
        print("This section needs a GPU.", file=sys.stderr)
        return {}
    figures: dict[str, float] = {}
    for runner, by_job in zip(RUNNERS, time_runners(RUNNERS), strict=True):
        for job, seconds in by_job.items():
            figures |= figures_of(f"{runner.shape['model_type']}, {job}", job, seconds)
    return figures
