"""llama.cpp, on the same weights. It must be built from source, for this CPU's vector units.

Flash attention was as fast in decoding, and faster on prompts and batches, in trials on a Zen 5.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from . import THREADS, Rows

MODEL_FILE = "model.gguf"
FILE_TYPES = {"fp16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
QUANTIZE_PROGRAM = str(Path(llama_cpp.__file__).with_name("lib") / "llama-quantize")

_silence = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_silence, None)
llama_cpp.llama_backend_init()


def export(source: Path, size: str, folder: Path) -> None:
    """Other sizes are made from the bfloat16 export, which is `source` then."""
    if size == "bf16":
        from .gguf_file import write_gguf  # here, since it imports torch

        write_gguf(str(source), folder / MODEL_FILE)
    else:
        quantize(source / MODEL_FILE, FILE_TYPES[size], folder / MODEL_FILE)


def quantize(original: Path, file_type: str, target: Path) -> None:
    """Writes what llama-quantize makes of a file, with its defaults. `file_type` is a name such as Q4_0."""
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}"), THREADS
    if llama_cpp.llama_model_quantize(bytes(original), bytes(target), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantize to {file_type}")


@contextmanager
def loaded(path: Path) -> Iterator[Any]:
    model = _load(path)
    try:
        yield model
    finally:
        llama_cpp.llama_model_free(model)


def _load(path: Path) -> Any:
    return llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())


class Runner:
    def __init__(self, folder: Path, flash: bool = True) -> None:
        self._model, self._flash = _load(folder / MODEL_FILE), flash
        self._context: Context | None = None

    def prepare(self, rows: int, length: int) -> None:
        if self._context is not None:
            self._context.close()
        self._context = Context(self._model, rows, length, self._flash)

    def generate(self, prompts: Rows, new_tokens: int) -> Rows:
        assert self._context is not None
        return self._context.generate(prompts, new_tokens)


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

    def generate(self, prompts: Rows, new_tokens: int) -> Rows:
        self._clear()
        answers = self._likeliest(prompts, 0)
        for position in range(len(prompts[0]), len(prompts[0]) + new_tokens - 1):
            tokens = self._likeliest([answer[-1:] for answer in answers], position)
            answers = [answer + token for answer, token in zip(answers, tokens, strict=True)]
        return answers

    def logprob(self, text: list[int]) -> float:
        """Of all its tokens but the first."""
        self._clear()
        self._run([text], 0, every_position=True)
        rows = ((self._logits(index), token) for index, token in enumerate(text[1:]))
        return sum(float(row[token] - row.max() - np.log(np.exp(row - row.max()).sum())) for row, token in rows)

    def _clear(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def _likeliest(self, rows: Rows, start: int) -> Rows:
        self._run(rows, start)
        return [[int(self._logits((row + 1) * len(rows[0]) - 1).argmax())] for row in range(len(rows))]

    def _run(self, rows: Rows, start: int, every_position: bool = False) -> None:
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
