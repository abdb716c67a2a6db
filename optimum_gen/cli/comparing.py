"""What `calibrate` and `quantize` share: scoring a model and its quantized copy on the same text."""

from __future__ import annotations

import argparse
import gc
from collections.abc import Iterator
from typing import TYPE_CHECKING

from optimum_gen.cli.parsing import SWITCH
from optimum_gen.errors import InputError
from optimum_gen.generator import Generator
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.jobs.records import Record
from optimum_gen.progress import tracked
from optimum_gen.results import Score

if TYPE_CHECKING:
    from optimum_gen.fp8.comparison import Outcome

WINDOW = 1024  # tokens; a longer text is cut into several
Text = list[int]


def add_text_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    add = parser.add_argument_group("text").add_argument
    add(
        "--prompt_file",
        required=required,
        metavar="FILE",
        help="sample text like your own: a .txt, .jsonl, .json, .csv or .tsv file",
    )
    add("--column_name", help="the column or field that holds the text")
    add("--encoding", help="the file's encoding (default: UTF-8, or what its byte-order mark says)")
    add("--use_chat_template", **SWITCH, help="make each text the user's turn in a chat of its own")


def free_last_model() -> None:
    """A card may not hold two."""
    gc.collect()
    gc.collect()  # the first pass only ran the finalizers that held it


def windows(records: list[Record], processor: InputProcessor, file: str, as_chats: bool) -> Iterator[Text]:
    """Each begins with BOS if its text does."""
    size = min(WINDOW, processor.max_length)
    for record in records:
        label = f"Line {record.line} of {file}"
        if record.call is not None:
            raise InputError(f"{file} is in OpenAI's batch format. Give records with a prompt or messages.")
        if record.prompt is not None and not as_chats:
            tokens = processor.encode(record.prompt, label)
        else:
            tokens = processor.encode_chat(record.messages or [{"role": "user", "content": record.prompt}], label)
        start = tokens[:1] if tokens[0] == processor.tokenizer.bos_token_id else []
        for first in range(len(start), len(tokens), size - len(start)):
            yield start + tokens[first : first + size - len(start)]


def score(generator: Generator, texts: list[Text], doing: str) -> list[Score]:
    size, scores = generator.options.batch_size, []
    for first in tracked(range(0, len(texts), size), doing, "batches"):
        scores += generator.score([(text[:1], text[1:]) for text in texts[first : first + size]], top_logprobs=1)
    return scores


def amount(texts: list[Text]) -> str:
    return f"{sum(map(len, texts)):,} tokens in {len(texts):,} text(s)"


def table(dtype: str, kind: str, plain: Outcome, quantized: Outcome) -> list[str]:
    rows = {
        "Perplexity": (plain.perplexity, quantized.perplexity),
        "Weights (MiB)": (plain.weights / 2**20, quantized.weights / 2**20),
        "KV cache (KiB a token)": (plain.cache_per_token / 2**10, quantized.cache_per_token / 2**10),
    }
    return [
        f"\n{'':<24}{'fp32' if dtype == 'float32' else 'bf16':>12}{kind:>12}{'change':>10}",
        *(f"{name:<24}{old:>12.3f}{new:>12.3f}{new / old - 1:>+10.2%}" for name, (old, new) in rows.items()),
        f"{'Top-1 agreement':<36}{plain.agreement(quantized):>12.1%}",
    ]
