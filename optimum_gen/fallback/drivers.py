"""Two ways to get a transformers model's logits a token at a time, while someone else picks the tokens."""

import contextlib
import copy
import queue
import threading
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from optimum_gen.model.family import Module

# Yields float32 logits [vocabulary] on the host, and is sent the token that was picked from them.
Steps = Generator[Tensor, int, None]
Driver = Callable[[list[int], int], Steps]  # from a prompt and the most new tokens

SHORTEST_STRETCH = 1024  # new tokens


@torch.no_grad()
def forward(model: Module, tokens: list[int]) -> Tensor:
    """Logits [tokens, vocabulary] of one text."""
    ids = torch.tensor([tokens]).to(model.device)
    return model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0]


def without_cache(model: Module, prompt: list[int], _new_tokens: int) -> Steps:
    """Reads the whole text again for each token, which asks nothing of a model but its forward."""
    tokens = list(prompt)
    while True:
        tokens.append((yield forward(model, tokens)[-1].float().cpu()))


def in_stretches(driver: Driver) -> Driver:
    """For a driver that pads its cache to the whole budget, which for a chat is the rest of the context.

    It gets a part of a long budget at a time, and reads the text so far as the prompt of the next part.
    """

    def steps(prompt: list[int], new_tokens: int) -> Steps:
        tokens, end = list(prompt), len(prompt) + new_tokens
        while len(tokens) < end:
            count = min(max(SHORTEST_STRETCH, len(tokens)), end - len(tokens))
            with contextlib.closing(driver(list(tokens), count)) as stretch:
                tokens.append((yield next(stretch)))
                for _ in range(count - 1):
                    tokens.append((yield stretch.send(tokens[-1])))

    return steps


class _Stop(BaseException):
    """Unwinds `generate` when no more tokens are wanted."""


class ThroughGenerate:
    """Only a model's own `generate` knows how to feed its cache or state. That call does not return between tokens,
    so it runs in a thread, which waits in a logits processor for each pick. The two threads never run at once.
    """

    def __init__(self, model: Module, new_config: Callable[..., Any] = GenerationConfig, **keywords: Any) -> None:
        """`new_config` makes a generation config, and `keywords` go to `generate`."""
        self._model, self._new_config, self._keywords = copy.copy(model), new_config, keywords
        # Left on this shallow copy, the checkpoint's sampling and stopping settings would apply a second time.
        self._model.generation_config = new_config()

    def __call__(self, prompt: list[int], new_tokens: int) -> Steps:
        offers: queue.SimpleQueue[Tensor | BaseException] = queue.SimpleQueue()
        picks: queue.SimpleQueue[int | None] = queue.SimpleQueue()

        def exchange(_ids: Tensor, scores: Tensor) -> Tensor:
            offers.put(scores[0].float().cpu())
            if (token := picks.get()) is None:
                raise _Stop
            forced = torch.zeros(scores.shape, dtype=scores.dtype)
            forced[0, token] = 1
            return forced.to(scores.device)

        def run() -> None:
            try:
                self._generate(prompt, new_tokens, exchange)
                offers.put(RuntimeError("The model's own generate ended before the text did."))
            except BaseException as error:
                offers.put(error)

        thread = threading.Thread(target=run, name="plain generate", daemon=True)
        thread.start()
        try:
            while isinstance(offer := offers.get(), Tensor):
                picks.put((yield offer))
            raise offer
        finally:
            picks.put(None)
            thread.join()

    @torch.no_grad()
    def _generate(self, prompt: list[int], new_tokens: int, processor: Callable[[Tensor, Tensor], Tensor]) -> None:
        ids = torch.tensor([prompt]).to(self._model.device)
        config = self._new_config(max_new_tokens=new_tokens, do_sample=False, use_cache=True, pad_token_id=0)
        self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            generation_config=config,
            logits_processor=LogitsProcessorList([processor]),
            **self._keywords,
        )
