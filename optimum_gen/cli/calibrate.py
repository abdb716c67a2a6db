"""`optimum-gen calibrate`: measure a model, quantize it, and compare the two on text that was not measured."""

from __future__ import annotations

import argparse
import dataclasses
import json
import logging
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optimum_gen.cli import comparing, model_flags
from optimum_gen.cli.comparing import Text
from optimum_gen.cli.console import console
from optimum_gen.cli.parsing import Parser
from optimum_gen.errors import InputError
from optimum_gen.fp8.adapt import dtype_beside, fit_options
from optimum_gen.fp8.config import QuantConfig, named_config, read_config
from optimum_gen.generator import Generator
from optimum_gen.jobs.records import Record, read_records
from optimum_gen.options import Options
from optimum_gen.parallel.group import on_first_rank
from optimum_gen.parallel.placement import read_placement

if TYPE_CHECKING:
    from optimum_gen.model.decoder import Decoder

logger = logging.getLogger(__name__)

DEFAULT_CONFIG = "maxabs_quant"
HOLD_OUT_EVERY = 5
WORST_MODULES = 8


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="optimum-gen calibrate",
        usage="%(prog)s MODEL --prompt_file FILE [flags]",
        description=f"Measure a model for FP8, quantize it with --quant_config (default: {DEFAULT_CONFIG}), and "
        f"compare that with bfloat16. One text in {HOLD_OUT_EVERY} is not measured, and serves the comparison.",
    )
    comparing.add_text_flags(parser, required=True)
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
    windows = comparing.windows(records, startup.reader, args)
    measured, held_out = on_first_rank(startup.group, lambda: _split(list(windows), args.prompt_file))
    generator = Generator.from_startup(startup)
    comparing.score(generator, measured, "Measuring")
    generator.save_measurements()
    print(f"Measured {comparing.amount(measured)} into {config.stem}*.json")
    assert startup.fp8 is not None
    return held_out, startup.fp8.chosen


def _compare(
    args: argparse.Namespace, options: Options, config: QuantConfig, held_out: list[Text], paths: list[str]
) -> list[str]:
    from optimum_gen.fp8.comparison import Outcome, Probe

    def load(quant_config: str) -> tuple[Generator, Decoder, list[str]]:
        comparing.free_last_model()
        startup = model_flags.start(args, dataclasses.replace(options, quant_config=quant_config))
        generator = Generator.from_startup(startup)
        assert generator.engine.decoder is not None  # measuring refused a model without a family
        return generator, generator.engine.decoder, startup.fp8.chosen if startup.fp8 else []

    generator, decoder, _ = load("")
    plain = Outcome.of(decoder, comparing.score(generator, held_out, "High precision"))
    probe = Probe(decoder, paths, max(held_out, key=len))
    del generator, decoder
    generator, decoder, paths = load(config.origin)
    quantized = Outcome.of(decoder, comparing.score(generator, held_out, "FP8"))
    errors = probe.errors(decoder, paths)
    where = "a CPU emulation of the linear layers" if generator.device.name == "cpu" else generator.device.name
    return [
        f"Compared on {comparing.amount(held_out)} that were not measured; FP8 ran on {where}.",
        *comparing.table(options.precision, "FP8", plain, quantized),
        *_worst_modules(errors, config),
    ]


def _split(windows: list[Text], file: str) -> tuple[list[Text], list[Text]]:
    """The texts to measure, and the ones to compare on. A text that is repeated counts once."""
    texts = [list(text) for text in dict.fromkeys(map(tuple, windows)) if len(text) > 1]
    if len(texts) < 2:
        raise InputError(
            f"{file} needs at least two different texts of two or more tokens: one to measure, and one to compare on."
        )
    held = range(min(HOLD_OUT_EVERY, len(texts)) - 1, len(texts), HOLD_OUT_EVERY)
    return [text for index, text in enumerate(texts) if index not in held], [texts[index] for index in held]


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
