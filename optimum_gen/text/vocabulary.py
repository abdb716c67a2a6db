"""What generation needs to know about a model's tokens."""

import copy
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from optimum_gen.params import SamplingParams
from optimum_gen.text.stopping import EOS_ALIAS


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer with its EOS and special tokens. Without a tokenizer there is no text."""

    tokenizer: Any
    eos_ids: frozenset[int]
    special_tokens: Mapping[int, str] = field(default_factory=dict)

    @functools.cached_property
    def size(self) -> int:
        """The tokenizer's count of ids. A model may have more, which have no text."""
        last_added = max(getattr(self.tokenizer, "added_tokens_decoder", ()), default=0)
        return max(len(self.tokenizer), 1 + last_added)

    def has_text(self, token: int) -> bool:
        return token < self.size and token not in self.special_tokens

    def showing(self, params: SamplingParams) -> "Vocabulary":
        """A vocabulary in which the special tokens that this request's text keeps are ordinary ones."""
        if params.skip_special_tokens and not params.keep_tokens:
            return self
        kept = set(params.keep_tokens)
        hidden = {token: text for token, text in self.special_tokens.items() if text not in kept}
        twin = copy.copy(self)  # with its cached size
        object.__setattr__(twin, "special_tokens", hidden if params.skip_special_tokens else {})
        return twin

    def ends(self, params: SamplingParams) -> tuple[frozenset[int], list[str]]:
        """The tokens and the strings that end a sequence."""
        tokenizer_eos = getattr(self.tokenizer, "eos_token_id", None)
        tokenizer_ends = self.eos_ids if tokenizer_eos is None else frozenset([tokenizer_eos])
        tokens = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            tokens |= self.eos_ids
            if params.is_chat:
                tokens |= tokenizer_ends
        if not params.eos_alias or EOS_ALIAS not in params.end_strings:
            return tokens, list(params.end_strings)
        is_only_eos = self.tokenizer is None or self.tokenizer.eos_token == EOS_ALIAS
        return tokens | tokenizer_ends, [end for end in params.end_strings if end != EOS_ALIAS or not is_only_eos]
