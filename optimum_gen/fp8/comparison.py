"""What FP8 costs: perplexity, agreement, memory, and the error that each module adds."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optimum_gen.fp8.measurements import largest_over
from optimum_gen.layers.kv_cache import KVCache
from optimum_gen.model.decoder import Decoder
from optimum_gen.results import Score

PROBE_TOKENS = 64  # every module's operands are kept for this many tokens


@dataclass(frozen=True)
class Outcome:
    """One model on the held-out text. Memory is in bytes, over all ranks."""

    perplexity: float
    top_tokens: list[int]
    weights: int
    cache_per_token: int

    @classmethod
    def of(cls, decoder: Decoder, scores: Sequence[Score]) -> "Outcome":
        logprobs = [logprob for score in scores for logprob in score.token_logprobs]
        top_tokens = [next(iter(best)) for score in scores for best in score.top_logprobs or ()]
        ranks = decoder.group.gather((_weight_bytes(decoder.model), _cache_bytes(decoder)))
        weights, cache = map(sum, zip(*ranks, strict=True))
        return cls(math.exp(min(-sum(logprobs) / len(logprobs), 700)), top_tokens, weights, cache)

    def agreement(self, other: "Outcome") -> float:
        """The share of positions at which both find the same token likeliest."""
        return sum(a == b for a, b in zip(self.top_tokens, other.top_tokens, strict=True)) / len(self.top_tokens)


class Probe:
    """Modules' operands and results in high precision. Given the same operands, an FP8 module shows its own error."""

    def __init__(self, decoder: Decoder, paths: Iterable[str], tokens: list[int], most: int = PROBE_TOKENS) -> None:
        self._tokens = tokens[:most]
        self._calls: dict[str, tuple[list[Any], Tensor]] = {}
        model = decoder.model
        hooks = [model.get_submodule(path).register_forward_hook(partial(self._keep, path)) for path in _units(paths)]
        try:
            self._predictions = self._predict(decoder)
        finally:
            for hook in hooks:
                hook.remove()

    def errors(self, decoder: Decoder, paths: Iterable[str]) -> dict[str, float]:
        """Each of these modules' mean relative error a token, on the rank where it is largest. Largest first."""
        own = {path: _relative(error, self._calls[path][1]) for path, error in self.deviations(decoder, paths)}
        return dict(sorted(largest_over(decoder.group.gather(own)).items(), key=lambda item: -item[1]))

    def deviations(self, decoder: Decoder, paths: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """By how much each of these modules' results is off, on this rank."""
        return ((path, self._deviation(decoder, path)) for path in _units(paths) if path in self._calls)

    def divergence(self, decoder: Decoder) -> float:
        """KL divergence a token, from the high-precision predictions. 0.01 costs about 1% of perplexity."""
        differences = self._predictions - self._predict(decoder)
        own = float((self._predictions.exp() * differences).sum(-1).mean().nan_to_num(math.inf))
        return decoder.group.share(own)

    def _predict(self, decoder: Decoder) -> Tensor:
        return decoder.model([self._tokens]).logits[0].cpu().log_softmax(-1)

    def _keep(self, path: str, module: nn.Module, operands: tuple[Any, ...], result: Tensor) -> None:
        if isinstance(module, KVCache):  # of the buffer, only the shape is needed
            operands = (operands[0].shape, *operands[1:])
        self._calls[path] = ([_moved(operand, "cpu") for operand in operands], _moved(result, "cpu"))

    @torch.no_grad()
    def _deviation(self, decoder: Decoder, path: str) -> Tensor:
        module, device, (kept, expected) = decoder.model.get_submodule(path), decoder.device, self._calls[path]
        operands = [_moved(operand, device.torch_device) for operand in kept]
        if isinstance(kept[0], torch.Size):
            operands[0] = module.allocate(kept[0][0], device.dtype, device.torch_device, kept[0])
        return module(*operands).cpu() - expected


def _relative(error: Tensor, expected: Tensor) -> float:
    """Token by token, because the first token's values can outweigh all the others together."""
    sizes = expected.float().norm(dim=-1)
    return float((error.float().norm(dim=-1) / sizes)[sizes > 0].mean()) if sizes.any() else 0.0


def _moved(operand: Any, device: str | torch.device) -> Any:
    return operand.to(device, copy=True) if isinstance(operand, Tensor) else operand


def _units(paths: Iterable[str]) -> list[str]:
    """A mixture of experts counts as one module."""
    return list(dict.fromkeys(path.partition(".experts.")[0] for path in paths))


def _weight_bytes(model: Any) -> int:
    head, table = (
        getattr(each, "weight", None) for each in (model.get_output_embeddings(), model.get_input_embeddings())
    )
    is_alike = isinstance(head, Tensor) and isinstance(table, Tensor) and head.dtype == table.dtype
    shared = head if is_alike and getattr(model.config, "tie_word_embeddings", False) else None
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()) if tensor is not shared)


def _cache_bytes(decoder: Decoder) -> int:
    """Of one more token. Recurrent states do not grow."""
    caches = (decoder.new_cache(pages=1, page_size=length).allocate() for length in (1, 2))
    shorter, longer = (sum(buffer.nbytes for pair in cache.buffers for buffer in pair) for cache in caches)
    return longer - shorter
