"""Loads the weights of a model that embeds or reranks: its encoder or decoder, and its pooler."""

import functools
import re
from pathlib import PurePosixPath

import torch
from torch import Tensor, nn

from optimum_gen.devices.base import Device
from optimum_gen.devices.kernels import AttentionSize, KernelSizes
from optimum_gen.errors import InputError
from optimum_gen.loading.build import load_decoder
from optimum_gen.loading.checkpoint import Checkpoint, some
from optimum_gen.loading.files import WEIGHT_FILES
from optimum_gen.loading.matching import check_plain
from optimum_gen.loading.pooling_config import DenseConfig
from optimum_gen.loading.pooling_source import PoolingSource
from optimum_gen.loading.skeleton import meta_model, tied
from optimum_gen.model.decoder import Decoder
from optimum_gen.model.encoder import Encoder
from optimum_gen.model.pooler import Pooler, Projection
from optimum_gen.parallel.group import Group

# Where checkpoints keep the modules of an `Encoder`, and those of an `EncoderLayer`. Several are joined into one.
EMBEDDING_MODULES = {
    "word_embeddings": ["embeddings.word_embeddings"],
    "position_embeddings": ["embeddings.position_embeddings"],
    "token_type_embeddings": ["embeddings.token_type_embeddings"],
    "embedding_norm": ["embeddings.LayerNorm"],
}
LAYER_MODULES = {
    "query_key_value": ["attention.self.query", "attention.self.key", "attention.self.value"],
    "attention_output": ["attention.output.dense"],
    "attention_norm": ["attention.output.LayerNorm"],
    "intermediate": ["intermediate.dense"],
    "output": ["output.dense"],
    "output_norm": ["output.LayerNorm"],
}
ENCODER_PREFIX = re.compile(r"^(bert|roberta)\.")
DECODER_CLASSIFIER = "score"


def load_encoder(source: PoolingSource, device: Device) -> Encoder:
    checkpoint = _with_plain_names(source.stored_checkpoint())
    with torch.device("meta"):
        encoder = Encoder(source.config, device)
    unused = {name for name in checkpoint.names() if name.startswith("encoder.")}
    for name, parameter in list(encoder.named_parameters()):
        path, _, attribute = name.rpartition(".")
        stored = stored_encoder_names(name)
        shape = (len(parameter) // len(stored), *parameter.shape[1:])
        weight = torch.cat([_read(checkpoint, each, shape) for each in stored])
        weight = weight.to(device.weight_dtype).to(device.torch_device)
        setattr(encoder.get_submodule(path), attribute, nn.Parameter(weight, requires_grad=False))
        unused.difference_update(stored)
    if unused:
        raise InputError(f"{checkpoint.origin} holds {some(sorted(unused))}, for which its config has no use.")
    device.flush()
    device.tune(encoder)
    if device.kernels.fuses_prompts:
        heads, width = source.architecture.heads, source.architecture.head_dim
        device.prove_kernels(KernelSizes(set(), set(), {AttentionSize(heads, heads, width)}))
        device.agree_on_operators(Group())
    return encoder.eval()


def load_headless_decoder(source: PoolingSource, device: Device, group: Group) -> Decoder:
    """A family's decoder without its output head, which such checkpoints often lack and a pooler never uses."""
    assert source.family is not None
    config, stored = tied(source.config), source.stored_checkpoint()
    skeleton = meta_model(config)
    head = skeleton.get_output_embeddings()
    head_path = next(path for path, module in skeleton.named_modules() if module is head)
    kept = [name for name in stored.names() if not name.startswith((f"{head_path}.", f"{DECODER_CLASSIFIER}."))]
    tensors = {name: functools.partial(stored.stored, name) for name in kept}
    if head.bias is not None:
        tensors[f"{head_path}.bias"] = functools.partial(torch.zeros, head.bias.shape)
    checkpoint = Checkpoint(tensors, stored.origin, stored.files)
    decoder = load_decoder(config, source.family, source.architecture, checkpoint, device, group)
    decoder.model.set_submodule(head_path, nn.Identity())
    return decoder


def load_pooler(source: PoolingSource) -> Pooler:
    pooling, config = source.pooling, source.config
    if pooling.task == "embed":
        dense = [_load_dense(source, layer) for layer in pooling.dense]
        return Pooler(pooling.modes, dense, pooling.normalizes, truncate_dim=pooling.truncate_dim)
    checkpoint, size = _with_plain_names(source.stored_checkpoint()), config.hidden_size
    if not source.is_encoder:
        shape = (pooling.size, getattr(config, "word_embed_proj_dim", size))
        head = _projection(checkpoint, DECODER_CLASSIFIER, shape, pooling.activation, has_bias=False)
        return Pooler(["lasttoken"], [head], pad_token_id=getattr(config, "pad_token_id", None))
    is_bert = config.model_type == "bert"
    first, second = ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
    hidden = _projection(checkpoint, first, (size, size), "Tanh")
    return Pooler(["cls"], [hidden, _projection(checkpoint, second, (pooling.size, size), pooling.activation)])


def dense_checkpoint(source: PoolingSource, layer: DenseConfig) -> Checkpoint:
    """The weights of one Dense module."""
    for name in WEIGHT_FILES:
        if path := source.files.find(str(PurePosixPath(layer.folder, name))):
            return Checkpoint.from_files([path], path)
    raise source.files.lacking(f"the weights in {layer.folder}")


def _load_dense(source: PoolingSource, layer: DenseConfig) -> Projection:
    shape = (layer.outputs, layer.inputs)
    projection = _projection(dense_checkpoint(source, layer), "linear", shape, layer.activation, layer.has_bias)
    return projection._replace(path="")


def _projection(
    checkpoint: Checkpoint, path: str, shape: tuple[int, int], activation: str, has_bias: bool = True
) -> Projection:
    weight = _read(checkpoint, f"{path}.weight", shape).to(torch.float32, copy=True)
    bias = _read(checkpoint, f"{path}.bias", shape[:1]).to(torch.float32, copy=True) if has_bias else None
    return Projection(weight, bias, activation, path)


def _read(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> Tensor:
    if name not in checkpoint:
        raise InputError(f"{checkpoint.origin} lacks a weight that its config calls for: {name}.")
    check_plain(checkpoint, name, shape)
    return checkpoint.tensor(name)


def stored_encoder_names(name: str) -> list[str]:
    """The stored tensors that, one below another, make a parameter of an `Encoder`."""
    path, _, attribute = name.rpartition(".")
    if path in EMBEDDING_MODULES:
        return [f"{stored}.{attribute}" for stored in EMBEDDING_MODULES[path]]
    _, index, module = path.split(".")
    return [f"encoder.layer.{index}.{stored}.{attribute}" for stored in LAYER_MODULES[module]]


def plain_name(name: str) -> str:
    """Without the prefix of an encoder that has a head, and without TensorFlow's names for a norm's weights."""
    return ENCODER_PREFIX.sub("", name).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _with_plain_names(checkpoint: Checkpoint) -> Checkpoint:
    tensors = {plain_name(name): functools.partial(checkpoint.stored, name) for name in checkpoint.names()}
    return Checkpoint(tensors, checkpoint.origin)
