"""The least that one rank must read and compute, from a checkpoint's sizes alone. It uses nothing of the product."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks._empty_checkpoint import Stored
from benchmarks._real_sizes import RECURRENT, WINDOWED, Layers, Model

CACHE_ITEM, STATE_ITEM, LOGIT_ITEM = 2, 4, 4  # bytes: bfloat16, float32 and float32


@dataclass(frozen=True)
class LeastCost:
    model: Model
    layers: Layers
    tensors: dict[str, Stored]

    def weight_bytes(self, tokens: int) -> float:
        """Each weight once. An expert counts by its chance to be chosen, if all are equally likely."""
        chosen = 1 - (1 - self._expert_share) ** tokens
        sizes = (tensor.nbytes * (chosen if ".experts." in name else 1) for name, tensor in self._multiplied.items())
        return sum(sizes) / self.model.ranks

    def cache_bytes(self, lengths: Sequence[int], shared: int = 0) -> float:
        """Each attended position once. The first `shared` positions are the same in every sequence."""
        positions = 0
        for window in self._windows:
            starts = [max(length - window, 0) if window else 0 for length in lengths]
            positions += sum(length - max(start, shared) for start, length in zip(starts, lengths, strict=True))
            positions += max(shared - min(starts), 0)
        return positions * self._position_bytes

    def held_bytes(self, in_global: int, in_windowed: int) -> float:
        """Of this many positions in each global layer, and in each windowed one."""
        return sum(in_windowed if window else in_global for window in self._windows) * self._position_bytes

    def state_bytes(self, rows: int) -> float:
        """A delta net reads and writes each state once."""
        if RECURRENT not in self.layers:
            return 0
        fields = self.model.fields
        state = fields["linear_num_value_heads"] * fields["linear_key_head_dim"] * fields["linear_value_head_dim"]
        return 2 * rows * self.layers.count(RECURRENT) * state * STATE_ITEM / self.model.ranks

    def logit_bytes(self, rows: int) -> float:
        return rows * self.model.fields["vocab_size"] * LOGIT_ITEM

    def prompt_flops(self, length: int) -> float:
        """Every layer on every token, causal attention, and the head on the last token."""
        fields = self.model.fields
        products = fields["vocab_size"] * fields["hidden_size"]
        for name, tensor in self.tensors.items():
            if ".layers." in name and len(tensor.shape) > 1:
                products += length * tensor.weights * (self._expert_share if ".experts." in name else 1)
        if "kv_lora_rank" in fields:
            features = fields["qk_nope_head_dim"] + fields["qk_rope_head_dim"] + fields["v_head_dim"]
        else:
            features = 2 * fields["head_dim"]
        for window in self._windows:
            pairs = sum(min(position, window or length) for position in range(1, length + 1))
            products += pairs * fields["num_attention_heads"] * features
        return 2 * products / self.model.ranks

    @property
    def _multiplied(self) -> dict[str, Stored]:
        """An embedding is only looked up, unless it is the head too."""
        is_tied = "lm_head.weight" not in self.tensors
        return {name: tensor for name, tensor in self.tensors.items() if is_tied or "embed_tokens" not in name}

    @property
    def _expert_share(self) -> float:
        return self.model.fields["num_experts_per_tok"] / self.model.experts if self.model.experts else 1

    @property
    def _windows(self) -> list[int | None]:
        """For each attention layer."""
        window = self.model.fields.get("sliding_window")
        return [window if kind == WINDOWED else None for kind in self.layers if kind != RECURRENT]

    @property
    def _position_bytes(self) -> float:
        fields = self.model.fields
        if "kv_lora_rank" in fields:  # every head reads the whole latent, so ranks that split heads each hold it
            return (fields["kv_lora_rank"] + fields["qk_rope_head_dim"]) * CACHE_ITEM
        return 2 * max(fields["num_key_value_heads"] / self.model.ranks, 1) * fields["head_dim"] * CACHE_ITEM
