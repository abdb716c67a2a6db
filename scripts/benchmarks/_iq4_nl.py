"""llama.cpp's IQ4_NL with an importance matrix, as a transformers model, so that one runner scores both sides.

llama-quantize makes the weights. The matrix holds what llama-imatrix would measure, each input's mean square. It is
measured here because our GGUF files have no real tokenizer.
"""

import struct
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from .runners.gguf_file import write_gguf


def iq4_nl_model(name: str, texts: list[list[int]], program: str, folder: Path) -> tuple[Any, float]:
    """The model, and its bits a weight. `program` is llama-quantize, and `texts` calibrate."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).requires_grad_(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    original, matrix, quantized = folder / "plain.gguf", folder / "importance.dat", folder / "iq4_nl.gguf"
    write_gguf(name, original)
    squares = _mean_squares(model, texts)
    _write_matrix({f"{names.get_name(path)}.weight": values for path, values in squares.items()}, matrix)
    subprocess.run([program, "--imatrix", matrix, original, quantized, "IQ4_NL"], check=True, capture_output=True)

    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(quantized).tensors}
    for path, parameter in model.named_parameters():
        tensor = stored[names.get_name(path, try_suffixes=(".weight",))]
        weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if path.endswith(("q_proj.weight", "k_proj.weight")):  # back from llama.cpp's order of rotary features
            weight = weight.view(-1, model.config.head_dim // 2, 2, weight.shape[-1]).transpose(1, 2)
        parameter.copy_(weight.reshape(parameter.shape))
    return model, 8 * sum(int(tensor.n_bytes) for tensor in stored.values()) / model.num_parameters()


def _mean_squares(model: Any, texts: list[list[int]]) -> dict[str, Tensor]:
    sums: dict[str, Tensor] = {}

    def add(path: str, _module: nn.Module, inputs: tuple[Tensor]) -> None:
        sums[path] = inputs[0][0].float().square().sum(0) + sums.get(path, 0)

    linears = {path: each for path, each in model.model.named_modules(prefix="model") if isinstance(each, nn.Linear)}
    hooks = [linear.register_forward_pre_hook(partial(add, path)) for path, linear in linears.items()]
    for text in texts:
        model.model(torch.tensor([text]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return {path: total / sum(map(len, texts)) for path, total in sums.items()}


def _write_matrix(entries: dict[str, Tensor], path: Path) -> None:
    """llama.cpp's binary layout: a count, and then each tensor's name, count of calls and values."""
    with path.open("wb") as file:
        file.write(struct.pack("<i", len(entries)))
        for name, values in entries.items():
            file.write(struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 1, len(values)))
            file.write(values.numpy().tobytes())
