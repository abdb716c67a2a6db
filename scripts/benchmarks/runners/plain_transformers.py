"""transformers' own `generate`, uncompiled, in the dtype that this processor multiplies faster."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from . import Rows, has_bfloat16_products


class Runner:
    def __init__(self, folder: Path) -> None:
        dtype = torch.bfloat16 if has_bfloat16_products() else torch.float32
        self._model = AutoModelForCausalLM.from_pretrained(folder).to(dtype)

    def prepare(self, rows: int, length: int) -> None:
        """Each call sizes its own cache."""

    def generate(self, prompts: Rows, new_tokens: int) -> Rows:
        ids = torch.tensor(prompts)
        lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
        texts = self._model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
        return texts[:, ids.shape[1] :].tolist()
