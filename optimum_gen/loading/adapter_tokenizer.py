"""The tokenizer and the chat template that an adapter was saved with, and so was trained with."""

import copy
import logging
from typing import Any

from optimum_gen.errors import InputError
from optimum_gen.loading.files import ModelFiles

logger = logging.getLogger(__name__)


class AdapterTokenizer:
    """`is_overruled` means that the caller chose a tokenizer, whose vocabulary is then used whatever the adapter's."""

    def __init__(self, files: ModelFiles, trusts_code: bool, is_overruled: bool) -> None:
        self._name, self._is_overruled = files.name, is_overruled
        self._tokenizer = None
        try:
            if files.holds_vocabulary:
                self._tokenizer = files.read_tokenizer(trusts_code)
        except InputError as error:
            if not is_overruled:
                raise InputError(f"{error} Mend the adapter's tokenizer, or name another with --tokenizer.") from error
        self._template = getattr(self._tokenizer, "chat_template", None) or files.read_chat_template()

    def for_merging(self, base: Any) -> Any:
        """The tokenizer of the merged model. It has the adapter's template, or else that of `base`."""
        if self._is_overruled:
            self._check_vocabulary(base)
        tokenizer = base if self._is_overruled or self._tokenizer is None else self._tokenizer
        template = self._template or getattr(base, "chat_template", None)
        if tokenizer is not None and template != getattr(tokenizer, "chat_template", None):
            tokenizer = copy.deepcopy(tokenizer)  # it may be the caller's
            tokenizer.chat_template = template
        return tokenizer

    def check_shared(self, base: Any, is_template_given: bool) -> None:
        """Adapters in one batch all use `base`, so refuse one that was trained on other tokens or another template."""
        if base is None:
            return
        self._check_vocabulary(base)
        if not is_template_given and self._template not in (None, getattr(base, "chat_template", None)):
            raise InputError(
                f"{self._name} has its own chat template, and adapters in one batch share one. "
                "Name that one with --chat_template, or give this adapter to --peft_model."
            )

    def _check_vocabulary(self, base: Any) -> None:
        if self._tokenizer is None or self._tokenizer.get_vocab() == base.get_vocab():
            return
        if not self._is_overruled:
            raise InputError(
                f"{self._name} has a tokenizer with other tokens than the model's, and adapters in one batch share "
                "one. Name that one with --tokenizer, or give this adapter to --peft_model."
            )
        logger.warning("%s has a tokenizer with other tokens than the given one, and it is not used.", self._name)
