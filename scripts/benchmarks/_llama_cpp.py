"""llama.cpp as a peer, on the same weights. It must be built from source, for this CPU's vector units."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from ._timing import best_seconds

THREADS = len(os.sched_getaffinity(0))
QUANTIZE_PROGRAM = str(Path(llama_cpp.__file__).with_name("lib") / "llama-quantize")
TRIAL_TOKENS = 8  # new tokens of the runs that choose its attention

_silence = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_silence, None)
llama_cpp.llama_backend_init()


def quantized(original: Path, kind: str) -> Path:
    """What llama-quantize makes of a file, with its defaults. `kind` is a name such as Q4_0."""
    path, settings = original.with_stem(kind), llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), THREADS
    if llama_cpp.llama_model_quantize(bytes(original), bytes(path), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantize to {kind}")
    return path


@contextmanager
def loaded(path: Path) -> Iterator[Any]:
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    try:
        yield model
    finally:
        llama_cpp.llama_model_free(model)


@contextmanager
def fastest_context(model: Any, prompts: list[list[int]], new_tokens: int) -> Iterator["Context"]:
    """With flash attention or without, whichever is faster on these prompts."""
    contexts = {
        str(flash): Context(model, len(prompts), len(prompts[0]) + new_tokens, flash) for flash in (True, False)
    }
    try:
        prompt = best_seconds({name: partial(each.generate, prompts, 1) for name, each in contexts.items()}, rounds=1)
        last, end = [each[-1:] for each in prompts], len(prompts[0])
        steps = best_seconds(
            {name: partial(each.decode, last, end, TRIAL_TOKENS) for name, each in contexts.items()}, 1
        )
        yield contexts[min(contexts, key=lambda name: prompt[name] + steps[name] * new_tokens / TRIAL_TOKENS)]
    finally:
        for context in contexts.values():
            context.close()


class Context:
    def __init__(self, model: Any, rows: int, length: int, flash: bool) -> None:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = rows * length
        settings.n_seq_max, settings.n_threads, settings.n_threads_batch = rows, THREADS, THREADS
        settings.flash_attn_type = int(flash)
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._batch = llama_cpp.llama_batch_init(rows * length, 0, 1)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> None:
        self._clear()
        self.decode(self._likeliest(prompts, 0), len(prompts[0]), new_tokens - 1)

    def decode(self, rows: list[list[int]], start: int, steps: int) -> None:
        for position in range(start, start + steps):
            rows = self._likeliest(rows, position)

    def logprob(self, text: list[int]) -> float:
        """Of all its tokens but the first."""
        self._clear()
        self._run([text], 0, every_position=True)
        rows = ((self._logits(index), token) for index, token in enumerate(text[1:]))
        return sum(float(row[token] - row.max() - np.log(np.exp(row - row.max()).sum())) for row, token in rows)

    def _clear(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)

    def _likeliest(self, rows: list[list[int]], start: int) -> list[list[int]]:
        self._run(rows, start)
        return [[int(self._logits((row + 1) * len(rows[0]) - 1).argmax())] for row in range(len(rows))]

    def _run(self, rows: list[list[int]], start: int, every_position: bool = False) -> None:
        batch, width = self._batch, len(rows[0])
        batch.n_tokens = len(rows) * width
        for index in range(batch.n_tokens):
            row, column = divmod(index, width)
            batch.token[index], batch.pos[index] = rows[row][column], start + column
            batch.logits[index] = every_position or column == width - 1
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, row
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")

    def _logits(self, index: int) -> Any:
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, index), (self._vocabulary,))
