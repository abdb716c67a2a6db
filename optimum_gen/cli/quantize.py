"""`optimum-gen quantize`: save a model in int8 or int4, and compare what was saved with the original."""

import argparse
import dataclasses
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from optimum_gen.cli import comparing, model_flags
from optimum_gen.cli.comparing import Text
from optimum_gen.cli.console import console, shows_progress
from optimum_gen.cli.parsing import SWITCH, Parser
from optimum_gen.diagnostics import prose
from optimum_gen.errors import InputError, require_integer
from optimum_gen.files.folders import require_new_folder
from optimum_gen.generator import Generator
from optimum_gen.inputs.processor import InputProcessor
from optimum_gen.jobs.records import read_records
from optimum_gen.options import Options
from optimum_gen.parallel.placement import read_placement
from optimum_gen.startup.local import open_run
from optimum_gen.startup.state import Startup

if TYPE_CHECKING:
    from optimum_gen.loading.quantizing import Saved

logger = logging.getLogger(__name__)

KINDS = ("int8", "int4")
WINDOW = 256  # tokens, of built-in text and of each row that calibrates
SCORED_WINDOWS = 8
CALIBRATION_TOKENS = 16384


def build_parser() -> Parser:
    parser = Parser(
        prog="optimum-gen quantize",
        usage="%(prog)s MODEL --quantize {int8,int4} --output_dir FOLDER [flags]",
        description="Quantize a model's weights, and save them as a compressed-tensors checkpoint, with int4 "
        "calibrated on sample text. Then compare perplexity with the original's, on --prompt_file or built-in text.",
        examples=[
            "optimum-gen quantize MODEL --quantize int8 --output_dir model-int8",
            "optimum-gen quantize MODEL --quantize int4 --output_dir model-int4 --portable",
        ],
        common=["--quantize", "--output_dir", "--calibration_file", "--prompt_file", "--portable", "--no_perplexity"],
    )
    add = parser.add_argument_group("output").add_argument
    add(
        "--output_dir",
        required=True,
        type=Path,
        metavar="FOLDER",
        help="a new or empty folder for the quantized checkpoint",
    )
    add("--portable", **SWITCH, help="save an int4 form that transformers, vLLM and vllm-gaudi all read")
    add("--keep_head", **SWITCH, help="leave the output head (lm_head) unquantized, as some runners need")
    add("--no_perplexity", **SWITCH, help="skip the comparison, as for an original that this machine cannot hold")
    add = parser.add_argument_group("calibration, for int4").add_argument
    add(
        "--calibration_file",
        metavar="FILE",
        help="sample text like your own, in a format of --prompt_file (default: built-in text)",
    )
    add(
        "--calibration_tokens",
        type=int,
        metavar="N",
        help=f"the most tokens to calibrate on (default: {CALIBRATION_TOKENS})",
    )
    add("--no_calibration", **SWITCH, help="round to nearest, as --quantize does while loading")
    comparing.add_text_flags(parser, required=False)
    model_flags.add_model_flags(parser, positional=True)
    model_flags.action_of(parser, "quantize").help = "what to save: int8 or int4 (required)"
    return parser


def main(argv: list[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    with console(args):
        options = model_flags.read_options(args)
        _refuse_misuse(args, options)
        plain = dataclasses.replace(options, quantize=None, quant_config="")
        startup = model_flags.start(args, plain)
        texts = [] if args.no_perplexity else _scored_texts(args, startup.processor)
        result = _save(args, startup, _calibration_rows(args, startup.processor, texts))
        size = sum(file.stat().st_size for file in args.output_dir.glob("*.safetensors"))
        bits = 8 * size / result.parameters
        print(f"Saved {size / 2**20:,.1f} MiB of weights, {bits:.2f} bits each, in {args.output_dir}", flush=True)
        if texts:
            saved = open_run(
                dataclasses.replace(plain, peft_model=None), str(args.output_dir), startup.source.tokenizer
            )
            print(*_compare(startup, saved, args.quantize, size, texts), sep="\n")
        print(*_describe_readers(result, args), sep="\n")
    return 0


def _save(args: argparse.Namespace, startup: Startup, rows: list[Text]) -> "Saved":
    from optimum_gen.loading.checkpoint import some
    from optimum_gen.loading.quantizing import save_quantized
    from optimum_gen.loading.recipe import Recipe

    recipe = Recipe(args.quantize, calibration=rows, keep_head=args.keep_head, portable=args.portable)
    result = save_quantized(startup.source, recipe, args.output_dir, shows_progress())
    if rows:
        print(f"Calibrated on {sum(map(len, rows)):,} tokens of {args.calibration_file or 'built-in text'}.")
    if result.uncalibrated:
        logger.warning(
            "The text gave no usable input to %s, so those were rounded without it. More --calibration_tokens, or more "
            "varied text, reach more experts.",
            some(result.uncalibrated),
        )
    return result


def _describe_readers(result: "Saved", args: argparse.Namespace) -> list[str]:
    lines = [
        "\nWho reads this checkpoint (vLLM and vllm-gaudi are judged by their source):",
        f"  {'optimum_gen':<14}yes",
    ]
    lines += [f"  {runner:<14}{f'no: {reason}' if reason else 'yes'}" for runner, reason in result.obstacles.items()]
    if any(result.obstacles.values()) and result.has_portable_form:
        lines.append(f"All of them read what {'' if args.quantize == 'int4' else '--quantize int4 '}--portable saves.")
    return lines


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
    if args.portable and args.quantize != "int4":
        raise InputError(
            "--portable needs --quantize int4: vllm-gaudi reads no 8-bit weights. The others need --keep_head."
        )
    if not _calibrates(args) and (args.calibration_file or args.calibration_tokens is not None):
        raise InputError(
            "--calibration_file and --calibration_tokens are for --quantize int4 without --no_calibration."
        )
    if args.calibration_tokens is not None:
        require_integer("--calibration_tokens", args.calibration_tokens, least=2)
    require_new_folder(args.output_dir)


def _calibrates(args: argparse.Namespace) -> bool:
    return args.quantize == "int4" and not args.no_calibration


def _read_texts(file: str, args: argparse.Namespace, processor: InputProcessor) -> list[Text]:
    records = list(read_records(file, args.encoding, args.column_name))
    windows = comparing.windows(records, processor, file, args.use_chat_template)
    if texts := [text for text in windows if len(text) > 1]:
        return texts
    raise InputError(f"{file} needs a text of two or more tokens.")


def _scored_texts(args: argparse.Namespace, processor: InputProcessor) -> list[Text]:
    if args.prompt_file:
        return _read_texts(args.prompt_file, args, processor)
    return prose.scored_windows(processor.encode, SCORED_WINDOWS, min(WINDOW, processor.max_length))


def _calibration_rows(args: argparse.Namespace, processor: InputProcessor, scored: list[Text]) -> list[Text]:
    """Rows of one length, with none of the texts that are scored."""
    if not _calibrates(args):
        return []
    tokens = args.calibration_tokens or CALIBRATION_TOKENS
    size = min(WINDOW, processor.max_length, tokens)
    if args.calibration_file:
        texts = _read_texts(args.calibration_file, args, processor)
    else:
        texts = prose.calibration_windows(processor.encode, tokens // size, size)
    held_out = set(map(tuple, scored))
    texts = [text for text in texts if tuple(text) not in held_out]
    if not texts:
        raise InputError(
            "--prompt_file holds all of the calibration text, which would flatter the score. Split the text."
        )
    return _even_rows(texts, processor.tokenizer.bos_token_id, size, tokens // size)


def _even_rows(texts: list[Text], bos: int | None, size: int, most: int) -> list[Text]:
    """The texts end to end, cut into rows that begin with BOS if they all do. Of too many, an even sample is taken."""
    start = texts[0][:1] if all(text[0] == bos for text in texts) else []
    stream = [token for text in texts for token in text[len(start) :]]
    length = min(size - len(start), len(stream))
    available = len(stream) // length
    count = min(most, available)
    firsts = (index * available // count * length for index in range(count))
    return [start + stream[first : first + length] for first in firsts]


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
