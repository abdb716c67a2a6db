"""This product, through `Generator`."""

import gc
from pathlib import Path
from typing import Any

from optimum_gen import Generator, SamplingParams

from .._costs import weight_bytes
from . import Rows


def export(source: Path, size: str, folder: Path) -> None:
    """The weights that `quantize=size` would run. Saved, they load in a fraction of the time."""
    from optimum_gen.loading.quantizing import save_quantized
    from optimum_gen.loading.recipe import Recipe
    from optimum_gen.loading.source import Source

    save_quantized(Source.from_pretrained(str(source)), Recipe(size), folder)


class Runner:
    def __init__(self, folder: Path, **options: Any) -> None:
        self._folder, self._options = folder, options
        self._generator: Any = None

    def prepare(self, rows: int, length: int) -> None:
        self._generator = None
        gc.collect()  # so that the weights are never held twice
        self._generator = Generator.from_pretrained(self._folder, batch_size=rows, max_length=length, **self._options)

    def generate(self, prompts: Rows, new_tokens: int) -> Rows:
        params = SamplingParams(max_new_tokens=new_tokens, ignore_eos=True)
        return [completion.token_ids for completion in self._generator.generate(prompts, params)]

    def weight_bytes(self) -> float:
        return weight_bytes(self._generator.model)
