"""The encoder of BERT, RoBERTa and XLM-RoBERTa, over rows that each hold several texts end to end."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from optimum_gen.devices.base import Device
from optimum_gen.errors import InputError
from optimum_gen.layers.step import masked_value
from optimum_gen.model.config_fields import Config
from optimum_gen.model.family import Architecture, require

ENCODER_TYPES = ("bert", "roberta", "xlm-roberta")


def encoder_architecture(config: Config) -> Architecture:
    """An encoder keeps nothing between steps, so it lists no layers."""
    require(config, position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    heads = config.num_attention_heads
    if config.hidden_size % heads:
        raise InputError(f"The config's hidden_size of {config.hidden_size} does not divide among its {heads} heads.")
    if config.hidden_act not in ACT2FN:
        raise InputError(f"The config's hidden_act {config.hidden_act!r} is unknown to transformers.")
    first_position = 0 if config.model_type == "bert" else config.pad_token_id + 1
    return Architecture(
        heads=heads,
        kv_heads=heads,
        head_dim=config.hidden_size // heads,
        context_length=config.max_position_embeddings - first_position,
        layers=[],
    )


class EncoderLayer(nn.Module):
    """Two-way attention and a feed-forward block, each followed by a layer norm."""

    def __init__(self, config: Config, device: Device) -> None:
        super().__init__()
        size = config.hidden_size
        self.heads, self.kernels, self.key_dtype = config.num_attention_heads, device.kernels, device.cache_dtype
        self.query_key_value = nn.Linear(size, 3 * size)
        self.attention_output = nn.Linear(size, size)
        self.attention_norm = nn.LayerNorm(size, config.layer_norm_eps)
        self.intermediate = nn.Linear(size, config.intermediate_size)
        self.activation = ACT2FN[config.hidden_act]
        self.output = nn.Linear(config.intermediate_size, size)
        self.output_norm = nn.LayerNorm(size, config.layer_norm_eps)

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        parts = self.query_key_value(hidden).chunk(3, dim=-1)
        query, key, value = (part.reshape(*part.shape[:2], self.heads, -1).transpose(1, 2) for part in parts)
        mixed = self._attend(query, key, value, mask).transpose(1, 2).reshape(hidden.shape)
        hidden = self.attention_norm(hidden + self.attention_output(mixed))
        return self.output_norm(hidden + self.output(self.activation(self.intermediate(hidden))))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        kernels, scale = self.kernels, query.shape[-1] ** -0.5
        if kernels.fuses_attention or kernels.fuses_prompts:
            key, value = key.to(self.key_dtype), value.to(self.key_dtype)
            return kernels.attention(query, key, value, mask, scale, "None", kernels.recomputes)
        scores = query @ key.transpose(2, 3) * scale + mask
        return torch.softmax(scores, dim=-1, dtype=torch.float32).to(value.dtype) @ value


class Encoder(nn.Module):
    """Embeddings and layers. Its output is the last layer's state for each token."""

    def __init__(self, config: Config, device: Device) -> None:
        super().__init__()
        size = config.hidden_size
        self.config, self.mask_dtype = config, device.dtype
        self.word_embeddings = nn.Embedding(config.vocab_size, size)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, size)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, size)
        self.embedding_norm = nn.LayerNorm(size, config.layer_norm_eps)
        self.layers = nn.ModuleList(EncoderLayer(config, device) for _ in range(config.num_hidden_layers))
        self._begin_step, self._run_layer = device.compile(_begin), device.compile(_run_layer)

    def positions(self, token_ids: Sequence[int]) -> list[int]:
        """One text's position ids. RoBERTa counts on from its padding token's id, and does not count that token."""
        if self.config.model_type == "bert":
            return list(range(len(token_ids)))
        padding = last = self.config.pad_token_id
        positions = []
        for token in token_ids:
            if token != padding:
                last += 1
            positions.append(padding if token == padding else last)
        return positions

    def forward(self, tokens: Tensor, positions: Tensor, token_types: Tensor, texts: Tensor) -> Tensor:
        """All are [rows, width]. A token attends to those of its row that have the same number in `texts`."""
        hidden, mask = self._begin_step(self, tokens, positions, token_types, texts)
        for layer in self.layers:
            hidden = self._run_layer(layer, hidden, mask)
        return hidden


def _begin(
    encoder: Encoder, tokens: Tensor, positions: Tensor, token_types: Tensor, texts: Tensor
) -> tuple[Tensor, Tensor]:
    """The first states, and the additive mask [rows, 1, width, width]."""
    hidden = encoder.word_embeddings(tokens) + encoder.token_type_embeddings(token_types)
    hidden = encoder.embedding_norm(hidden + encoder.position_embeddings(positions))
    is_hidden = texts[:, None, :, None] != texts[:, None, None, :]
    return hidden, is_hidden.to(encoder.mask_dtype) * masked_value(encoder.mask_dtype)


def _run_layer(layer: nn.Module, hidden: Tensor, mask: Tensor) -> Tensor:
    """The layer is an argument, so that one compiled graph serves them all."""
    return layer(hidden, mask)
