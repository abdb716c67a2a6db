"""`optimum-gen calibrate`: measure a model, quantize it, and compare the two on text that was not measured."""

from __future__ import annotations

import argparse
import dataclasses
import gc
import json
import logging
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optimum_gen.cli import model_flags
from optimum_gen.cli.console import console, shows_progress
from optimum_gen.cli.parsing import SWITCH, Parser
from optimum_gen.engine.reader import RequestReader
from optimum_gen.errors import InputError
from optimum_gen.fp8.adapt import dtype_beside, fit_options
from optimum_gen.fp8.config import QuantConfig, named_config, read_config
from optimum_gen.generator import Generator
from optimum_gen.jobs.records import Record, read_records
from optimum_gen.options import Options
from optimum_gen.parallel.group import on_first_rank
from optimum_gen.parallel.placement import read_placement
from optimum_gen.results import Score

if TYPE_CHECKING:
    from optimum_gen.fp8.comparison import Outcome
    from optimum_gen.model.decoder import Decoder

logger = logging.getLogger(__name__)

DEFAULT_CONFIG = "maxabs_quant"
WINDOW = 1024  # tokens; a longer text is cut into several
HOLD_OUT_EVERY = 5
WORST_MODULES = 8
Text = list[int]


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="optimum-gen calibrate",
        usage="%(prog)s MODEL --prompt_file FILE [flags]",
        description=f"Measure a model for FP8, quantize it with --quant_config (default: {DEFAULT_CONFIG}), and "
        f"compare that with bfloat16. One text in {HOLD_OUT_EVERY} is not measured, and serves the comparison.",
    )
    add = parser.add_argument_group("text").add_argument
    add("--prompt_file", required=True, metavar="FILE", help="text like yours in use: .txt, .jsonl, .json, .csv, .tsv")
    add("--column_name", help="the column or field that holds the text")
    add("--encoding", help="the file's encoding (default: as found)")
    add("--use_chat_template", **SWITCH, help="make each text the user's turn in a chat of its own")
    model_flags.add_model_flags(parser, positional=True)
    return parser


def main(argv: list[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    with console(args), tempfile.TemporaryDirectory() as folder:
        model_flags.model_name(args)
        options = model_flags.read_options(args)
        config = read_config(named_config(options) or DEFAULT_CONFIG)
        if config.measures:
            logger.warning("%s is a config for measuring, so its default scale method is used.", config.origin)
            config = read_config(_write_config(folder, config.settings | {"mode": "QUANTIZE"}))
        options = fit_options(dataclasses.replace(options, dtype=options.dtype or dtype_beside(config)), config)
        reads = read_placement().rank == 0  # standard input can be read once, and other hosts may lack the file
        records = list(read_records(args.prompt_file, args.encoding, args.column_name)) if reads else []
        held_out, paths = _measure(args, options, config, records, folder)
        print(*_compare(args, options, config, held_out, paths), sep="\n")
    return 0


def _write_config(folder: str, settings: dict[str, Any]) -> str:
    (file := Path(folder, f"{settings['mode'].lower()}.json")).write_text(json.dumps(settings))
    return str(file)


def _measure(
    args: argparse.Namespace, options: Options, config: QuantConfig, records: list[Record], folder: str
) -> tuple[list[Text], list[str]]:
    """Write measurements of every module, so that any blocklist can use them. Returns the held-out texts too."""
    files = ("dump_stats_path", "observer", "seperate_measure_files")
    measuring = {"mode": "MEASURE"} | {key: value for key, value in config.settings.items() if key in files}
    startup = model_flags.start(args, dataclasses.replace(options, quant_config=_write_config(folder, measuring)))
    from optimum_gen.fp8.runs import Run

    Run(config, startup.device, startup.group)  # refuses now what the last step would refuse
    windows = _windows(records, startup.reader, args)
    measured, held_out = on_first_rank(startup.group, lambda: _split(list(windows), args.prompt_file))
    generator = Generator.from_startup(startup)
    _score(generator, measured, "Measuring")
    generator.save_measurements()
    print(f"Measured {_amount(measured)} into {config.stem}*.json")
    assert startup.fp8 is not None
    return held_out, startup.fp8.chosen


def _compare(
    args: argparse.Namespace, options: Options, config: QuantConfig, held_out: list[Text], paths: list[str]
) -> list[str]:
    from optimum_gen.fp8.comparison import Outcome, Probe

    def load(quant_config: str) -> tuple[Generator, Decoder, list[str]]:
        gc.collect()  # a card may not hold two models
        gc.collect()  # the first pass only ran the finalizers that held the last one
        startup = model_flags.start(args, dataclasses.replace(options, quant_config=quant_config))
        generator = Generator.from_startup(startup)
        assert generator.engine.decoder is not None  # measuring refused a model without a family
        return generator, generator.engine.decoder, startup.fp8.chosen if startup.fp8 else []

    generator, decoder, _ = load("")
    plain = Outcome.of(decoder, _score(generator, held_out, "High precision"))
    probe = Probe(decoder, paths, max(held_out, key=len))
    del generator, decoder
    generator, decoder, paths = load(config.origin)
    quantized = Outcome.of(decoder, _score(generator, held_out, "FP8"))
    errors = probe.errors(decoder, paths)
    where = "a CPU emulation of the linear layers" if generator.device.name == "cpu" else generator.device.name
    return [
        f"Compared on {_amount(held_out)} that were not measured; FP8 ran on {where}.",
        *_table("fp32" if options.dtype == "float32" else "bf16", plain, quantized),
        *_worst_modules(errors, config),
    ]


def _windows(records: list[Record], reader: RequestReader, args: argparse.Namespace) -> Iterator[Text]:
    """Each begins with BOS if its text does."""
    size = min(WINDOW, reader.max_length)
    for record in records:
        label = f"Line {record.line} of {args.prompt_file}"
        if record.call is not None:
            raise InputError(f"{args.prompt_file} is in OpenAI's batch format. Give records with a prompt or messages.")
        if record.prompt is not None and not args.use_chat_template:
            tokens = reader.encode(record.prompt, label)
        else:
            tokens = reader.encode_chat(record.messages or [{"role": "user", "content": record.prompt}], label)
        start = tokens[:1] if tokens[0] == reader.tokenizer.bos_token_id else []
        for first in range(len(start), len(tokens), size - len(start)):
            yield start + tokens[first : first + size - len(start)]


def _split(windows: list[Text], file: str) -> tuple[list[Text], list[Text]]:
    """The texts to measure, and the ones to compare on. A text that is repeated counts once."""
    texts = [list(text) for text in dict.fromkeys(map(tuple, windows)) if len(text) > 1]
    if len(texts) < 2:
        raise InputError(
            f"{file} needs at least two different texts of two or more tokens: one to measure, and one to compare on."
        )
    held = range(min(HOLD_OUT_EVERY, len(texts)) - 1, len(texts), HOLD_OUT_EVERY)
    return [text for index, text in enumerate(texts) if index not in held], [texts[index] for index in held]


def _score(generator: Generator, texts: list[Text], doing: str) -> list[Score]:
    from tqdm import tqdm

    size, scores = generator.options.batch_size, []
    for first in tqdm(range(0, len(texts), size), desc=doing, disable=None if shows_progress() else True, leave=False):
        scores += generator.score([(text[:1], text[1:]) for text in texts[first : first + size]], top_logprobs=1)
    return scores


def _amount(texts: list[Text]) -> str:
    return f"{sum(map(len, texts)):,} tokens in {len(texts):,} text(s)"


def _table(precision: str, plain: Outcome, quantized: Outcome) -> list[str]:
    rows = {
        "Perplexity": (plain.perplexity, quantized.perplexity),
        "Weights (MiB)": (plain.weights / 2**20, quantized.weights / 2**20),
        "KV cache (KiB a token)": (plain.cache_per_token / 2**10, quantized.cache_per_token / 2**10),
    }
    return [
        f"\n{'':<24}{precision:>12}{'FP8':>12}{'change':>10}",
        *(f"{name:<24}{old:>12.3f}{new:>12.3f}{new / old - 1:>+10.2%}" for name, (old, new) in rows.items()),
        f"{'Top-1 agreement':<36}{plain.agreement(quantized):>12.1%}",
    ]


def _worst_modules(errors: dict[str, float], config: QuantConfig) -> list[str]:
    worst = list(errors)[:WORST_MODULES]
    blocked = config.settings["blocklist"]
    blocklist = blocked | {"names": blocked["names"] + [f"^{re.escape(path)}$" for path in worst]}
    return [
        "\nModules with the largest error of their own (relative, the mean over tokens):",
        *(f"{errors[path]:>8.2%}  {path}" for path in worst),
        "\nTo keep them in high precision, put this in your QUANTIZE config. It needs no new measurements.",
        f'"blocklist": {json.dumps(blocklist)}',
    ]
