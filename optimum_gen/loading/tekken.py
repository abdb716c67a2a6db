"""Mistral's tokenizer file, as a fast tokenizer."""

import importlib
from pathlib import Path
from typing import Any

import transformers
from tokenizers import processors

from optimum_gen.errors import InputError
from optimum_gen.loading.checkpoint import read_json
from optimum_gen.model.config_fields import IS_TRANSFORMERS_4

FILE = "tekken.json"


def read_tokenizer(path: Path, chat_template: str | dict[str, str] | None) -> Any:
    if IS_TRANSFORMERS_4:
        raise InputError(
            f"A tokenizer that comes only as {FILE} needs transformers 5, and {transformers.__version__} is installed. "
            "Upgrade it, or name a folder with a tokenizer.json in --tokenizer."
        )
    if "special_tokens" not in read_json(path) and not transformers.utils.is_mistral_common_available():
        raise InputError(f"{path} is of an older form, which lists no special tokens. Run: pip install mistral-common")
    mistral = importlib.import_module("transformers.integrations.mistral")
    tokenizer = mistral.convert_tekken_tokenizer(str(path))
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    # Mistral's models are trained on texts that begin with BOS, which the conversion does not add.
    bos = tokenizer.bos_token
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", pair=f"{bos} $A {bos} $B", special_tokens=[(bos, tokenizer.bos_token_id)]
    )
    return tokenizer
