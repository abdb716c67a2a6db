"""A rank's peak private memory while it loads, as a multiple of the weights that it ends up holding.

The checkpoint is a random float32 Llama of 500 MB. Each case is a fresh process that loads as rank 0 of a group;
loading sends nothing, so the other ranks need not run. Private memory is Linux's RssAnon, read after every torch op,
less its value once the imports are done. Weights that stay mapped from the file are not private: ranks share them.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

from optimum_gen.loading.build import load_decoder
from optimum_gen.options import Options
from optimum_gen.parallel.group import Group
from optimum_gen.startup.local import open_run

SIZES = {
    "vocab_size": 10_000,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 9,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}
CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "2 ranks, float32": (2, {}),
    "2 ranks, converted to bf16": (2, {"dtype": "bfloat16"}),
    "2 ranks, converted to bf16, tuned": (2, {"dtype": "bfloat16", "use_hpu_graphs": True}),
    "8 ranks, converted to bf16": (8, {"dtype": "bfloat16"}),
}


def private_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class PeakMemory(TorchDispatchMode):
    peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.peak = max(self.peak, private_bytes())
        return result


def peak_over_shard(folder: str, ranks: int, options: dict[str, Any]) -> float:
    group = Group()
    group.size = ranks
    startup = open_run(Options(device="cpu", habana_defaults=True, **options), folder, group=group)
    source = startup.source
    assert source.family is not None
    with PeakMemory() as memory:
        torch.empty(1, device="meta").normal_()  # torch imports more on its first op of this kind
        before = private_bytes()
        checkpoint = source.open_checkpoint()
        decoder = load_decoder(source.config, source.family, source.architecture, checkpoint, startup.device, group)
    return (memory.peak - before) / sum(parameter.nbytes for parameter in decoder.model.parameters())


def measure(model: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        LlamaForCausalLM(LlamaConfig(**SIZES)).save_pretrained(folder)
        results = {"checkpoint, MB": sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6}
        for case in CASES:
            results[f"peak over shard, {case}"] = float(
                subprocess.check_output([sys.executable, __file__, folder, case])
            )
    return results


if __name__ == "__main__":
    print(peak_over_shard(sys.argv[1], *CASES[sys.argv[2]]))
