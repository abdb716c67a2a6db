"""OpenVINO GenAI, on a model that optimum-intel exports and NNCF compresses.

Its settings were the fastest in trials on a Zen 5. Paged attention reads long prompts faster than the SDPA back end,
and bfloat16 faster than float32. Integer weights gain up to a half from rounded activations. The cache's type matters
little.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai

from . import THREADS, Rows, group_size, has_bfloat16_products

MODEL_FILE = "openvino_model.xml"


def export(source: Path, size: str, folder: Path) -> None:
    """Integer weights are made from the 16-bit export, which is `source` then."""
    if size == "bf16":
        from optimum.exporters.openvino import main_export
        from optimum.intel import OVConfig

        # Without a config, a model of more than a billion weights would become int8.
        main_export(str(source), folder, "text-generation-with-past", ov_config=OVConfig(dtype="auto"))
        return

    import nncf

    model = openvino.Core().read_model(source / MODEL_FILE)
    if size == "int8":
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
    else:
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT4_SYM, group_size=_group_size(source))
    openvino.save_model(model, folder / MODEL_FILE, compress_to_fp16=False)
    for file in source.glob("*.json"):
        shutil.copy(file, folder)


def _group_size(folder: Path) -> int:
    return group_size(json.loads((folder / "config.json").read_text())["hidden_size"])


class Runner:
    def __init__(self, folder: Path, **settings: Any) -> None:
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False
        scheduler.max_num_batched_tokens = 2048
        scheduler.cache_size = 1  # GB
        properties = {
            "scheduler_config": scheduler,
            "INFERENCE_NUM_THREADS": THREADS,
            "INFERENCE_PRECISION_HINT": "bf16" if has_bfloat16_products() else "f32",
            "KV_CACHE_PRECISION": "bf16" if has_bfloat16_products() else "u8",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": _group_size(folder),
        }
        self._pipeline = openvino_genai.LLMPipeline(folder, "CPU", **(properties | settings))

    def prepare(self, rows: int, length: int) -> None:
        """Each call sizes its own cache."""

    def generate(self, prompts: Rows, new_tokens: int) -> Rows:
        ids = np.array(prompts, dtype=np.int64)
        inputs = openvino_genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        config = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, apply_chat_template=False)
        return self._pipeline.generate(inputs, config).tokens
