"""`optimum-gen calibrate`: measure a model, quantize it, and compare the two on text that was not measured."""

from __future__ import annotations

import argparse
import dataclasses
import json
import logging
import math
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optimum_gen.cli import comparing, model_flags
from optimum_gen.cli.comparing import Text
from optimum_gen.cli.console import console
from optimum_gen.cli.parsing import Parser
from optimum_gen.errors import InputError
from optimum_gen.files.folders import write_atomically
from optimum_gen.fp8.config import CHOSEN_CONFIG, QuantConfig, named_config, read_config
from optimum_gen.generator import Generator
from optimum_gen.jobs.records import Record, read_records
from optimum_gen.options import Options
from optimum_gen.parallel.group import on_first_rank
from optimum_gen.parallel.placement import read_placement
from optimum_gen.startup.defaults import fit_options

if TYPE_CHECKING:
    from optimum_gen.fp8.comparison import Probe
    from optimum_gen.model.decoder import Decoder

logger = logging.getLogger(__name__)

DEFAULT_CONFIG = "maxabs_quant"
MAX_DIVERGENCE = 1.5  # percent
HOLD_OUT_EVERY = 5
WORST_MODULES = 8


def build_parser() -> Parser:
    parser = Parser(
        prog="optimum-gen calibrate",
        usage="%(prog)s MODEL --prompt_file FILE [flags]",
        description="Measure a model for FP8, choose what to leave in high precision unless --quant_config says, and "
        f"compare the result with the original, on one text in {HOLD_OUT_EVERY}, which is not measured.",
        examples=[
            "optimum-gen calibrate MODEL --prompt_file texts.txt",
            "QUANT_CONFIG=hqt_output/calibrated.json optimum-gen serve MODEL",
        ],
        common=["--prompt_file", "--use_chat_template", "--max_divergence", "--quant_config", "--disk_offload"],
    )
    comparing.add_text_flags(parser, required=True)
    parser.add_argument(
        "--max_divergence",
        type=float,
        metavar="PERCENT",
        help=f"keep modules out of FP8 until it adds about this much perplexity (default: {MAX_DIVERGENCE})",
    )
    model_flags.add_model_flags(parser, positional=True)
    return parser


def main(argv: list[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    with console(args), tempfile.TemporaryDirectory() as folder:
        model_flags.model_name(args)
        options = model_flags.read_options(args)
        config = read_config((given := named_config(options)) or DEFAULT_CONFIG)
        if args.max_divergence is not None and (given or not 0 < args.max_divergence < math.inf):
            raise InputError("--max_divergence takes a percentage above 0, and cannot go with a given FP8 config.")
        if config.measures:
            logger.warning("%s is a config for measuring, so its default scale method is used.", config.origin)
            config = read_config(_write_config(folder, config.settings | {"mode": "QUANTIZE"}))
        reads = read_placement().rank == 0  # standard input can be read once, and other hosts may lack the file
        records = list(read_records(args.prompt_file, args.encoding, args.column_name)) if reads else []
        measured, held_out, paths, dtype = _measure(args, options, config, records, folder)
        # Both sides of the comparison run as the quantized model will.
        options = fit_options(dataclasses.replace(options, dtype=dtype), config)

        from optimum_gen.fp8.choosing import CHOOSING_TOKENS, sample_of
        from optimum_gen.fp8.comparison import Outcome, Probe

        models = _Models(args, dataclasses.replace(options, save_quantized_model_with_inc=False))
        models.load("")
        plain = Outcome.of(models.decoder, comparing.score(models.generator, held_out, "High precision"))
        if given:
            probe = Probe(models.decoder, paths, max(held_out, key=len))
            models.load(config.origin)
            advice = _worst_modules(probe.errors(models.decoder, models.paths), config)
        else:  # the choice must not see the text on which it is judged
            sample = sample_of(measured, models.generator.processor.max_length)
            probe = Probe(models.decoder, paths, sample, CHOOSING_TOKENS)
            models.load(config.origin)
            config, advice = _choose(models, probe, config, (args.max_divergence or MAX_DIVERGENCE) / 100, folder)
        quantized = Outcome.of(models.decoder, comparing.score(models.generator, held_out, "FP8"))
        device = models.generator.device.name
        where = "a CPU emulation of the linear layers" if device == "cpu" else device
        print(f"Compared on {comparing.amount(held_out)} that were not measured; FP8 ran on {where}.")
        print(*comparing.table(options.precision, "FP8", plain, quantized), *advice, sep="\n")
        if options.save_quantized_model_with_inc:
            models.load(config.origin, save_quantized_model_with_inc=True)
    return 0


def _write_config(folder: str, settings: dict[str, Any]) -> str:
    (file := Path(folder, f"{settings['mode'].lower()}.json")).write_text(json.dumps(settings))
    return str(file)


def _measure(
    args: argparse.Namespace, options: Options, config: QuantConfig, records: list[Record], folder: str
) -> tuple[list[Text], list[Text], list[str], str]:
    """Measure every module, so that any blocklist can be used.

    Returns the measured texts, the others, the modules' paths, and the dtype in which the model ran.
    """
    shared = ("dump_stats_path", "observer", "seperate_measure_files", "hp_dtype")
    measuring = {"mode": "MEASURE"} | {key: value for key, value in config.settings.items() if key in shared}
    changes: dict[str, Any] = {"quant_config": _write_config(folder, measuring), "save_quantized_model_with_inc": False}
    startup = model_flags.start(args, dataclasses.replace(options, **changes))
    from optimum_gen.fp8.runs import Run
    from optimum_gen.fp8.saving import check_savable

    Run(config, startup.device, startup.group)  # refuses now what the last step would refuse
    if options.save_quantized_model_with_inc:
        check_savable(config, startup.source, startup.group.size, options.saved_model_path)
    windows = comparing.windows(records, startup.processor, args.prompt_file, args.use_chat_template)
    measured, held_out = on_first_rank(startup.group, lambda: _split(list(windows), args.prompt_file))
    generator = Generator.from_startup(startup)
    comparing.score(generator, measured, "Measuring")
    generator.save_measurements()
    print(f"Measured {comparing.amount(measured)} into {config.stem}*.json")
    assert startup.fp8 is not None
    return measured, held_out, startup.fp8.chosen, startup.options.precision


class _Models:
    """The model in one precision at a time, since a card may not hold two."""

    def __init__(self, args: argparse.Namespace, options: Options) -> None:
        self._args, self._options = args, options
        self.paths: list[str] = []  # of the modules in FP8

    def load(self, quant_config: str, **changes: Any) -> None:
        vars(self).pop("generator", None)
        comparing.free_last_model()
        options = dataclasses.replace(self._options, quant_config=quant_config, **changes)
        startup = model_flags.start(self._args, options)
        self.generator = Generator.from_startup(startup)
        self.paths = startup.fp8.chosen if startup.fp8 else []

    @property
    def decoder(self) -> Decoder:
        assert self.generator.engine.decoder is not None  # measuring refused a model without a family
        return self.generator.engine.decoder


def _choose(
    models: _Models, probe: Probe, config: QuantConfig, allowed: float, folder: str
) -> tuple[QuantConfig, list[str]]:
    """From `config`, which `models` has loaded, leave out the most harmful parts. Ends with that model loaded."""
    from optimum_gen.fp8 import choosing

    found, settings = probe.divergence(models.decoder), config.settings
    left_out: dict[choosing.Part, float] = {}
    lines = [f"\nWith all in FP8, the divergence on a sample of the measured text is {found:.2%}."]
    if found > allowed:
        parts = choosing.by_part(probe.deviations(models.decoder, models.paths), models.decoder.family.layers)
        models.load("")
        harms = {part: choosing.harm(models.decoder, probe, errors) for part, errors in parts.items()}
        while True:
            left_out |= {part: harms.pop(part) for part in choosing.worst_parts(harms, found, allowed)}
            settings = config.settings | {"blocklist": {"names": [part.pattern for part in left_out]}}
            models.load(_write_config(folder, settings))
            if (found := probe.divergence(models.decoder)) <= allowed or len(harms) == 1:
                break
        lines.append(f"These parts add the most, and stay in high precision. That leaves {found:.2%}.")
        lines += [f"{harm:>8.2%}  {part.name}" for part, harm in left_out.items()]
    if found > allowed:
        logger.warning("Even the most harmless part exceeds --max_divergence. FP8 does not suit this model.")
    chosen = {key: settings[key] for key in ("mode", "scale_method", "dump_stats_path", "blocklist")}
    file = config.stem.with_name(CHOSEN_CONFIG)
    on_first_rank(models.decoder.group, lambda: write_atomically(file, json.dumps(chosen, indent=2) + "\n"))
    return read_config(_write_config(folder, settings)), [*lines, f"\nTo use this: QUANT_CONFIG={file}"]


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
