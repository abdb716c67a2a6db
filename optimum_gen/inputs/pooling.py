"""Checks texts to embed, rerank or classify, and turns them into the engine's requests."""

from __future__ import annotations

import threading
from collections import abc
from typing import TYPE_CHECKING, Any, NoReturn

from optimum_gen.errors import InputError, require_integer
from optimum_gen.inputs.processor import InputProcessor, as_list
from optimum_gen.request import PoolTask, Request, TokenPrompt
from optimum_gen.text.prompts import Prompt, require_unicode

if TYPE_CHECKING:
    from optimum_gen.loading.pooling_source import PoolingSource

TEXTS_AT_ONCE = 64  # that the tokenizer gets, while it is locked
Truncate = bool | int  # True keeps as many tokens as fit, and a number at most so many


class TooLongError(InputError):
    """A text has more tokens than the model reads, and truncation was not asked for."""


class PoolingProcessor(InputProcessor):
    """The input processor of a model that embeds or reranks. It refuses whatever would generate."""

    def __init__(self, source: PoolingSource) -> None:
        super().__init__(source, None)
        self.pooling = source.pooling
        self._token_types: int = source.config.type_vocab_size if source.is_encoder else 0
        self._lock = threading.Lock()  # truncation is a state of the tokenizer

    @property
    def abilities(self) -> tuple[str, ...]:
        if self.pooling.task == "embed":
            return ("embed",)
        return ("rerank", "classify") if self.pooling.size == 1 else ("classify",)

    def request(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise self.cannot("generate")

    def chat(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise self.cannot("generate")

    def score_requests(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise self.cannot("score continuations")

    def embed_requests(
        self,
        texts: abc.Iterable[Prompt],
        truncate: Truncate = False,
        dimensions: int | None = None,
        prompt_name: str | None = None,
    ) -> list[Request]:
        """A request for each text, which is a string or all of its token ids. One string counts as one text."""
        texts = [texts] if isinstance(texts, str) else as_list(texts, "texts")
        if dimensions is not None:
            require_integer("dimensions", dimensions, 1, self.pooling.size)
        keep, prompt = self._tokens_to_keep(truncate), self._prompt(prompt_name)
        labels = [f"Text {number + 1}" for number in range(len(texts))] if len(texts) > 1 else ["The text"] * len(texts)
        strings = [prompt + _checked(text, label) for text, label in zip(texts, labels, strict=True) if _is_text(text)]
        encoded, prompt_length = self._tokenized(strings, keep), self._unpooled_length(prompt)
        requests = []
        for text, label in zip(texts, labels, strict=True):
            if _is_text(text):
                token_ids, _ = next(encoded)
                task = PoolTask(first_pooled=prompt_length, dimensions=dimensions)
            elif prompt:
                raise InputError(f"{label} is token ids, before which no prompt can be put. Give it as a string.")
            else:
                token_ids, task = self._given_ids(text, label, keep), PoolTask(dimensions=dimensions)
            requests.append(self._pool_request(token_ids, task, label))
        return requests

    def pair_requests(self, pairs: abc.Sequence[tuple[str, str]], truncate: Truncate = False) -> list[Request]:
        """A request for each query and its document. Truncation shortens the longer of the two first."""
        for number, (query, document) in enumerate(pairs, start=1):
            _checked(query, "The query")
            _checked(document, f"Document {number}")
        encoded = self._tokenized(pairs, self._tokens_to_keep(truncate, is_pair=True))
        return [
            self._pool_request(token_ids, PoolTask(token_types), f"Document {number} with its query")
            for number, (token_ids, token_types) in enumerate(encoded, start=1)
        ]

    def _tokens_to_keep(self, truncate: Truncate, is_pair: bool = False) -> int | None:
        if isinstance(truncate, bool):
            return self.max_length if truncate else None
        least = self.tokenizer.num_special_tokens_to_add(is_pair) + (2 if is_pair else 1)
        require_integer("The length to truncate to", truncate, least, self.max_length)
        return truncate

    def _prompt(self, name: str | None) -> str:
        prompts = self.pooling.prompts
        name = self.pooling.default_prompt_name if name is None else name
        if name is None:
            return ""
        if not isinstance(name, str) or name not in prompts:
            raise InputError(f"This model has no prompt named {name!r:.60}. It has: {', '.join(prompts) or 'none'}.")
        return prompts[name]

    def _unpooled_length(self, prompt: str) -> int:
        """How many leading tokens are left out of the pooling."""
        if not prompt or self.pooling.includes_prompt:
            return 0
        [(token_ids, _)] = self._tokenized([prompt], None)
        return len(token_ids) - 1 if token_ids[-1] in self.tokenizer.all_special_ids else len(token_ids)

    def _tokenized(
        self, texts: abc.Sequence[str | tuple[str, str]], keep: int | None
    ) -> abc.Iterator[tuple[list[int], list[int] | None]]:
        """The token ids of each text or pair, and their types if the model reads any."""
        if self.pooling.lowercases:
            texts = [text.lower() if isinstance(text, str) else (text[0].lower(), text[1].lower()) for text in texts]
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            with self._lock:
                encoded = self.tokenizer(
                    list(texts[start : start + TEXTS_AT_ONCE]),
                    truncation=keep is not None,
                    max_length=keep,
                    return_attention_mask=False,
                    verbose=False,
                )
            token_types = encoded.get("token_type_ids") if self._token_types else None
            for index, token_ids in enumerate(encoded["input_ids"]):
                yield token_ids, token_types[index] if token_types else None

    def _given_ids(self, given: Prompt, label: str, keep: int | None) -> list[int]:
        """Some clients send the ids of OpenAI's tokenizer unasked. They would give a vector that means nothing."""
        cure = "Send the text itself. In LangChain, set check_embedding_ctx_length=False."
        try:
            token_ids = self.encode(given, label)
        except InputError as error:
            raise InputError(f"{error} {cure}") from error
        with self._lock:
            sample = self.tokenizer("a", return_special_tokens_mask=True)
        is_added = sample["special_tokens_mask"]
        before = sample["input_ids"][: is_added.index(0)]
        after = sample["input_ids"][len(is_added) - is_added[::-1].index(0) :]
        if token_ids[: len(before)] != before or token_ids[len(token_ids) - len(after) :] != after:
            raise InputError(f"{label} lacks this model's special tokens, so another tokenizer made its ids. {cure}")
        if keep is not None and len(token_ids) > keep:
            return token_ids[: keep - len(after)] + after
        return token_ids

    def _pool_request(self, token_ids: list[int], task: PoolTask, label: str) -> Request:
        if len(token_ids) > self.max_length:
            raise TooLongError(
                f"{label} has {len(token_ids)} tokens, but {self._limit}. Shorten it, or ask for truncation "
                "(truncate=True in Python, truncate_prompt_tokens in a request, --max_input_tokens in a job)."
            )
        if len(token_ids) <= task.first_pooled:
            raise InputError(f"{label} is empty.")
        if max(token_ids) >= self.vocab_size or max(task.token_types or [-1]) >= self._token_types:
            raise InputError(f"{label} has a token that the model lacks, so the tokenizer does not belong to it.")
        return Request(TokenPrompt(token_ids), task)


def able_to(job: str, processor: InputProcessor) -> PoolingProcessor:
    """The processor, if its model can do this job."""
    if not isinstance(processor, PoolingProcessor) or job not in processor.abilities:
        raise processor.cannot(job)
    return processor


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _checked(text: object, label: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{label} must be a string; got {text!r:.60}.")
    require_unicode(text, label)
    return text
