"""optimum-habana's flags for quantized checkpoints. The config picks the reader, so they only say what to expect."""

import argparse
from typing import TYPE_CHECKING

from optimum_gen.cli.parsing import SWITCH, group
from optimum_gen.errors import InputError

if TYPE_CHECKING:
    from optimum_gen.loading.source import Source

# The name of the format that each flag is for. Neural Compressor saves several.
EXPECTED = {
    "load_quantized_model_with_autogptq": "GPTQ",
    "load_quantized_model_with_autoawq": "AWQ",
    "load_quantized_model_with_inc": None,
    "load_quantized_model": None,
}


def add_quantized_flags(parser: argparse.ArgumentParser) -> None:
    add = group(parser, "quantized checkpoints, which load without a flag too")
    for flag, name in EXPECTED.items():
        add(f"--{flag}", **SWITCH, help=f"refuse a checkpoint that is not {name or 'quantized'}")
    add("--quantize_with_bnb", **SWITCH, help="the same as --quantize nf4")


def read_quantize(args: argparse.Namespace) -> str | None:
    if args.quantize_with_bnb and args.quantize not in (None, "nf4"):
        raise InputError(f"--quantize_with_bnb means --quantize nf4, and --quantize {args.quantize} is given too.")
    return "nf4" if args.quantize_with_bnb else args.quantize


def check_expected(args: argparse.Namespace, source: "Source") -> None:
    found = source.stored_format and source.stored_format.name
    for flag, name in EXPECTED.items():
        if getattr(args, flag, False) and (found is None or name not in (None, found)):
            raise InputError(
                f"--{flag} is for a checkpoint that is {name or 'quantized'}, and this one is {found or 'plain'}. "
                "Drop the flag: config.json picks the reader, and --quantize shrinks a plain checkpoint."
            )
