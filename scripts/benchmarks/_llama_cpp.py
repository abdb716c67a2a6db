"""llama.cpp as a peer, on the same bfloat16 weights. It must be built from source, for this CPU's vector units."""

import os
import tempfile
from pathlib import Path

import llama_cpp
import numpy as np

from ._gguf import write_gguf

THREADS = len(os.sched_getaffinity(0))


class LlamaCpp:
    def __init__(self, model: str) -> None:
        llama_cpp.llama_backend_init()
        self._silence = llama_cpp.llama_log_callback(lambda *_: None)
        llama_cpp.llama_log_set(self._silence, None)
        self._folder = tempfile.TemporaryDirectory()
        path = Path(self._folder.name) / "model.gguf"
        write_gguf(model, path)
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))

    def prepare(self, rows: int, length: int) -> None:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = rows * length
        settings.n_seq_max, settings.n_threads, settings.n_threads_batch = rows, THREADS, THREADS
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        self._batch = llama_cpp.llama_batch_init(rows * length, 0, 1)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
        rows = self._step(prompts, 0)
        for position in range(len(prompts[0]), len(prompts[0]) + new_tokens - 1):
            rows = self._step(rows, position)

    def _step(self, rows: list[list[int]], start: int) -> list[list[int]]:
        batch, width = self._batch, len(rows[0])
        batch.n_tokens = len(rows) * width
        for index in range(batch.n_tokens):
            row, column = divmod(index, width)
            batch.token[index], batch.pos[index] = rows[row][column], start + column
            batch.logits[index], batch.n_seq_id[index], batch.seq_id[index][0] = column == width - 1, 1, row
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        last = (llama_cpp.llama_get_logits_ith(self._context, (row + 1) * width - 1) for row in range(len(rows)))
        return [[int(np.ctypeslib.as_array(logits, (self._vocabulary,)).argmax())] for logits in last]
