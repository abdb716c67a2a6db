"""ONNX Runtime GenAI, on a model from its own builder. It has no 16-bit products on x86, so "bf16" is float32.

Integer weights get int8 activations, and the head is as small as the rest. Past and present share one cache.
"""

import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai

from . import THREADS, Rows, group_size

MODEL_FILE, CONFIG_FILE = "model.onnx", "genai_config.json"
INT8_ACTIVATIONS = 4  # an accuracy level


def export(source: Path, size: str, folder: Path) -> None:
    """Integer weights are made from the float32 export, which is `source` then."""
    if size == "bf16":
        _build(source, folder)
    else:
        _quantize(source, int(size.removeprefix("int")), folder)


def _build(source: Path, folder: Path) -> None:
    # Only the last position of a prompt needs logits, and a head of its own can be quantized.
    options = ["prune_lm_head=true", "shared_embeddings=false", "hf_token=false"]
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        flags = [f"--input={source}", f"--output={folder}", f"--cache_dir={scratch}/cache"]
        flags += ["--precision=fp32", "--execution_provider=cpu", "--extra_options", *options]
        subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *flags], check=True)


def _quantize(source: Path, bits: int, folder: Path) -> None:
    """As the builder does, but one matrix at a time. The builder holds the float32 model in memory twice."""
    import onnx
    import onnx_ir
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)  # a line for each node
    os.chdir(source)  # the weights are looked for here
    model = onnx.load(MODEL_FILE, load_external_data=False)
    block = group_size(json.loads(Path(CONFIG_FILE).read_text())["model"]["decoder"]["hidden_size"])
    quantizer = MatMulNBitsQuantizer(model, bits, block, is_symmetric=True, accuracy_level=INT8_ACTIVATIONS)
    quantizer.process()
    quantized = onnx_ir.from_proto(quantizer.model.model)
    onnx_ir.external_data.set_base_dir(quantized.graph, source)
    onnx_ir.save(quantized, folder / MODEL_FILE, external_data=f"{MODEL_FILE}.data")
    shutil.copy(CONFIG_FILE, folder)


class Runner:
    def __init__(self, folder: Path, search: dict[str, Any] | None = None, **session: Any) -> None:
        config = onnxruntime_genai.Config(str(folder))
        decoder = {"session_options": {"intra_op_num_threads": THREADS} | session}
        config.overlay(json.dumps({"model": {"decoder": decoder}, "search": search or {}}))
        self._model = onnxruntime_genai.Model(config)

    def prepare(self, rows: int, length: int) -> None:
        """Each call sizes its own cache."""

    def generate(self, prompts: Rows, new_tokens: int) -> Rows:
        length = len(prompts[0]) + new_tokens
        params = onnxruntime_genai.GeneratorParams(self._model)
        params.set_search_options(batch_size=len(prompts), min_length=length, max_length=length, do_sample=False)
        generator = onnxruntime_genai.Generator(self._model, params)
        generator.append_tokens(np.array(prompts, dtype=np.int32))
        for _ in range(new_tokens):
            generator.generate_next_token()
        return [generator.get_sequence(row)[-new_tokens:].tolist() for row in range(len(prompts))]
