"""The flags of every command that loads a model, and the `Options` that they give."""

import argparse
import contextlib
import json
from typing import Any

from optimum_gen.cli import idle_flags, quantized_flags, refused_flags
from optimum_gen.cli.parsing import SWITCH, add_declared, group
from optimum_gen.cli.spellings import also_spelled
from optimum_gen.errors import InputError
from optimum_gen.keywords.declaring import Vllm, declared
from optimum_gen.options import (
    BF16,
    COMPILER,
    FUSED,
    GAUDI,
    GRAPHS,
    HUB_KEYWORDS,
    PAGES,
    RANKS,
    SLOTS,
    UNFUSED,
    Options,
)
from optimum_gen.progress import Progress
from optimum_gen.startup.local import open_run
from optimum_gen.startup.state import Startup

FUSED_ATTENTION = ("sdpa", "flash_attention_2", "flash_attention_3")
ALWAYS_IN_EFFECT = {
    "--use_kv_cache": "the KV cache is always used",
    "--trim_logits": "only the positions that are needed reach the output head",
    "--reduce_recompile": "inputs are padded on the host",
    "--regional_compile": "Gaudi compiles a layer at a time",
    "--dynamo_allow_unspec_int_on_nn_module": "set whenever Gaudi compiles",
}


def add_model_flags(parser: argparse.ArgumentParser, positional: bool = False) -> None:
    """With `positional`, the model may be named without its flag."""
    add = group(parser, "model")
    if positional:
        add("model", nargs="?", metavar="MODEL", help="a Hub id or a local folder (or give --model_name_or_path)")
    also_spelled(
        add("--model_name_or_path", metavar="MODEL", help="the model's Hub id or local folder"), Vllm("--model")
    )
    also_spelled(add("--model_revision", default="main", help="the Hub revision (default: main)"), Vllm("--revision"))
    add("--subfolder", default="", metavar="PATH", help="where the model lies inside its repository or folder")
    add(
        "--tokenizer",
        metavar="NAME",
        help="another tokenizer's Hub id or folder (default: the adapter's, or the model's)",
    )
    also_spelled(add("--token", help="a Hub access token; it is never printed"), Vllm("--hf-token"))
    add("--trust_remote_code", **SWITCH, help="run the repository's own model and tokenizer code")
    add("--trust_remote_code_tokenizer", **SWITCH, help="run the repository's code for the tokenizer alone")
    add("--bf16", **SWITCH, help="the same as --dtype bfloat16")
    add_declared(parser, Options, "model")
    add(
        "--lora_modules",
        nargs="+",
        action="extend",
        metavar="NAME=PATH",
        help="LoRA adapters that requests choose by name",
    )
    group(parser, "attention")(
        "--attn_implementation", metavar="NAME", help="eager for unfused attention, or sdpa for fused"
    )

    add = group(parser, "several cards")
    add("--verbose_workers", **SWITCH, help="let every rank print")
    add("--local_rank", type=int, default=0, help="accepted from launchers; LOCAL_RANK decides")

    add = group(parser, "always in effect")
    for flag, reason in ALWAYS_IN_EFFECT.items():
        add(flag, **SWITCH, help=reason)
    quantized_flags.add_quantized_flags(parser)
    refused_flags.add_refused_flags(parser)


def action_of(parser: argparse.ArgumentParser, name: str) -> argparse.Action:
    return parser._option_string_actions[f"--{name}"]


def use_habana_defaults(parser: argparse.ArgumentParser) -> None:
    """Make the flags and their help say what optimum-habana's scripts do by default."""
    parser.set_defaults(use_hpu_graphs=False)
    action_of(parser, "dtype").help = "the weights' precision; auto is the checkpoint's (default: float32)"
    action_of(parser, "use_hpu_graphs").help = "use HPU or CUDA graphs, or on a CPU the C++ kernels (default: off)"


def read_options(args: argparse.Namespace, **overrides: Any) -> Options:
    """Refuses flags that are unsupported or contradict each other. It does not import torch."""
    model_name(args)
    refused_flags.refuse_given(args)
    if args.attn_implementation not in (None, "eager", *FUSED_ATTENTION):
        raise InputError(f"--attn_implementation {args.attn_implementation} is not supported. Use eager or sdpa.")
    values = {name: getattr(args, name) for name in declared(Options) if name in args}
    if args.attn_implementation is not None:
        values["use_flash_attention"] = args.use_flash_attention or args.attn_implementation in FUSED_ATTENTION
    if args.bf16:
        if args.dtype not in (None, "bfloat16"):
            raise InputError(f"--bf16 and --dtype {args.dtype} contradict each other. Give one of them.")
        values["dtype"] = "bfloat16"
    values["quantize"] = quantized_flags.read_quantize(args)
    values["adapters"] = _named_adapters(getattr(args, "lora_modules", None) or [])
    return Options(**values | overrides)


def _named_adapters(pairs: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for pair in pairs:
        name, folder = _name_and_folder(pair)
        if not name or not folder:
            raise InputError(f"--lora_modules takes NAME=PATH, as in sql=loras/sql; got {pair!r:.60}.")
        if name in adapters:
            raise InputError(f"--lora_modules gives the name {name!r} twice.")
        adapters[name] = folder
    return adapters


def _name_and_folder(pair: str) -> tuple[str, str]:
    """From NAME=PATH, or from the JSON object that vLLM also takes."""
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(pair):
            case {"name": str(name), "path": str(folder)}:
                return name, folder
    name, _, folder = pair.partition("=")
    return name, folder


def model_name(args: argparse.Namespace) -> str:
    names = {getattr(args, "model", None), args.model_name_or_path} - {None}
    if len(names) != 1:
        raise InputError("Name one model, with --model_name_or_path.")
    return str(names.pop())


def start(args: argparse.Namespace, options: Options) -> Startup:
    """Open the device and read the model's config and tokenizer."""
    hub = {name: getattr(args, name) for name in HUB_KEYWORDS}
    runs_other_code = args.trust_remote_code or args.trust_remote_code_tokenizer
    with Progress("Starting"):
        startup = open_run(options, model_name(args), args.tokenizer, owns_process=not runs_other_code, **hub)
    quantized_flags.check_expected(args, startup.source)
    device, kernels = startup.device, startup.device.kernels
    is_met = {
        GAUDI: device.name == "hpu",
        GRAPHS: device.captures,
        COMPILER: device.compiles,
        RANKS: startup.group.size > 1,
        SLOTS: startup.options.page_size is None,
        PAGES: startup.options.page_size is not None,
        BF16: startup.options.dtype == "bfloat16",
        FUSED: kernels.fuses_attention or kernels.fuses_prompts,
        UNFUSED: not kernels.fuses_attention,
    }
    idle_flags.warn(Options, startup.options, is_met)
    return startup
