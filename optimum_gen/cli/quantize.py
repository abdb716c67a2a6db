"""`optimum-gen quantize`: save a model in int8 or int4, and compare what was saved with the original."""

import argparse
import dataclasses
from pathlib import Path

from optimum_gen.cli import comparing, model_flags
from optimum_gen.cli.comparing import Text
from optimum_gen.cli.console import console
from optimum_gen.cli.parsing import SWITCH, Parser
from optimum_gen.diagnostics.prose import reference_prose
from optimum_gen.errors import InputError
from optimum_gen.files.folders import require_new_folder
from optimum_gen.generator import Generator
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.jobs.records import read_records
from optimum_gen.options import Options
from optimum_gen.parallel.placement import read_placement
from optimum_gen.startup.local import open_run
from optimum_gen.startup.state import Startup

KINDS = ("int8", "int4")
PROSE_WINDOWS, PROSE_WINDOW = 8, 256


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="optimum-gen quantize",
        usage="%(prog)s MODEL --quantize {int8,int4} --output_dir FOLDER [flags]",
        description="Round a model's weights, with no calibration, and save them as a compressed-tensors checkpoint. "
        "Then score it beside the original, on --prompt_file or else on Python's language reference.",
    )
    add = parser.add_argument_group("output").add_argument
    add("--output_dir", required=True, type=Path, metavar="FOLDER", help="a new or empty folder")
    add("--keep_head", **SWITCH, help="leave the output head as it is, for runners that need that")
    add("--no_perplexity", **SWITCH, help="only save, as for an original that this machine cannot hold")
    comparing.add_text_flags(parser, required=False)
    model_flags.add_model_flags(parser, positional=True)
    return parser


def main(argv: list[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    with console(args):
        options = model_flags.read_options(args)
        _refuse_misuse(args, options)
        plain = dataclasses.replace(options, quantize=None, quant_config="")
        startup = model_flags.start(args, plain)
        texts = [] if args.no_perplexity else _texts(args, startup.processor)

        from optimum_gen.loading.saving import save_quantized

        save_quantized(startup.source, args.quantize, args.output_dir, args.keep_head)
        size = sum(file.stat().st_size for file in args.output_dir.glob("*.safetensors"))
        print(f"Saved {size / 2**20:,.1f} MiB of weights in {args.output_dir}", flush=True)
        if texts:
            saved = open_run(
                dataclasses.replace(plain, peft_model=None), str(args.output_dir), startup.source.tokenizer
            )
            print(*_compare(startup, saved, args.quantize, size, texts), sep="\n")
    return 0


def _refuse_misuse(args: argparse.Namespace, options: Options) -> None:
    if options.quantize not in KINDS:
        raise InputError("Say what to save: --quantize int8 or --quantize int4.")
    if options.quant_config:
        raise InputError("--quant_config is for FP8, which `optimum-gen calibrate` prepares.")
    if options.adapters:
        raise InputError("--lora_modules cannot be saved. --peft_model merges one adapter before rounding.")
    if read_placement().size > 1:
        raise InputError("Run `optimum-gen quantize` as one process. What it saves loads on any number of cards.")
    if args.no_perplexity and args.prompt_file:
        raise InputError("--prompt_file is the text for the perplexity, which --no_perplexity leaves out.")
    require_new_folder(args.output_dir)


def _texts(args: argparse.Namespace, processor: InputProcessor) -> list[Text]:
    if args.prompt_file:
        records = list(read_records(args.prompt_file, args.encoding, args.column_name))
        if texts := [text for text in comparing.windows(records, processor, args) if len(text) > 1]:
            return texts
        raise InputError(f"{args.prompt_file} needs a text of two or more tokens.")
    prose, size = reference_prose(), min(PROSE_WINDOW, processor.max_length)
    starts = range(0, len(prose), len(prose) // PROSE_WINDOWS)[:PROSE_WINDOWS]
    return [processor.encode(prose[start : start + 8 * size])[:size] for start in starts]


def _compare(original: Startup, saved: Startup, kind: str, size: int, texts: list[Text]) -> list[str]:
    """Sizes are as stored. In memory they depend on how the device packs weights."""
    from optimum_gen.fp8.comparison import Outcome

    def outcome(startup: Startup, doing: str, weights: int) -> Outcome:
        comparing.free_last_model()
        generator = Generator.from_startup(startup)
        assert generator.engine.decoder is not None  # saving refused a model without a family
        scores = comparing.score(generator, texts, doing)
        return dataclasses.replace(Outcome.of(generator.engine.decoder, scores), weights=weights)

    precision, checkpoint = original.options.precision, original.source.stored_checkpoint()
    plain_size = sum(checkpoint.stored(name).nbytes for name in checkpoint.names())
    del checkpoint  # a pickled one is in memory
    table = comparing.table(precision, kind, outcome(original, "Original", plain_size), outcome(saved, kind, size))
    return [f"Compared on {comparing.amount(texts)}.", *table]
