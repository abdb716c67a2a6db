"""llama.cpp as a peer, on the same bfloat16 weights. It must be built from source, for this CPU's vector units."""

import json
import os
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

THREADS = len(os.sched_getaffinity(0))


class LlamaCpp:
    def __init__(self, model: str) -> None:
        llama_cpp.llama_backend_init()
        self._silence = llama_cpp.llama_log_callback(lambda *_: None)
        llama_cpp.llama_log_set(self._silence, None)
        self._folder = tempfile.TemporaryDirectory()
        path = Path(self._folder.name) / "model.gguf"
        _write_gguf(model, path)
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


def _write_gguf(model: str, path: Path) -> None:
    folder = Path(
        model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "model.safetensors"])
    )
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_tokenizer_model("none")  # prompts are token ids
    writer.add_vocab_size(config["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring features; transformers rotates the two halves of a head.
            count = heads if "q_proj" in name else kv_heads
            tensor = tensor.reshape(count, 2, -1, tensor.shape[-1]).transpose(1, 2).reshape(tensor.shape)
        target = names.get_name(name, try_suffixes=(".weight",))
        if tensor.ndim == 1:
            writer.add_tensor(target, tensor.float().numpy())
        else:
            raw = tensor.bfloat16().contiguous().view(torch.uint8).numpy()
            writer.add_tensor(target, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
