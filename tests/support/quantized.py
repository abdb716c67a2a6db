"""Tiny checkpoints of random codes. tests/formats/with_packages holds the readers to each format's own package."""

import json

from safetensors.torch import load_file, save_file

from optimum_gen.diagnostics.quantized import WIDTHS, write_random
from optimum_gen.diagnostics.tiny import tiny_config
from optimum_gen.loading.source import Source
from optimum_gen.planning.footprint import Layout


def write(folder, layout, model_type=None, **overrides):
    model_type = model_type or ("mixtral" if layout == "MXFP4" else "llama")
    write_random(folder, layout, tiny_config(model_type, **WIDTHS | overrides))
    return str(folder)


def rewrite(folder, change):
    """`change` takes the tensors and the quantization_config."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    config = json.loads((folder / "config.json").read_text())
    change(tensors, config["quantization_config"])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def dequantized(folder):
    return Source.from_pretrained(str(folder)).load_plain_model()


def held_bytes(model):
    """A tied head is a view of the embedding."""
    tensors = sorted([*model.parameters(), *model.buffers()], key=lambda each: each.nbytes)
    by_memory = {id(each) if each.device.type == "hpu" else each.untyped_storage().data_ptr(): each for each in tensors}
    return sum(each.nbytes for each in by_memory.values())


def planned_bytes(source, device, rank=0, ranks=1):
    layout = Layout(source.config, source.family, source.architecture, device.options, None, device.dtype)
    return layout.footprint(rank, ranks).weights
