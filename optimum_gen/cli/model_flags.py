"""The flags of every command that loads a model, and the `Options` that they give."""

import argparse
import dataclasses
import logging
from typing import Any

from optimum_gen.cli import refused_flags
from optimum_gen.cli.parsing import SWITCH, SWITCH_OR_VALUE, at_least
from optimum_gen.errors import InputError
from optimum_gen.loading.startup import Startup
from optimum_gen.options import DEVICES, PARALLEL_STRATEGIES, Options

logger = logging.getLogger(__name__)

FUSED_ATTENTION = ("sdpa", "flash_attention_2", "flash_attention_3")
ALWAYS_IN_EFFECT = {
    "--use_kv_cache": "the cache is always used",
    "--trim_logits": "only the positions that are needed reach the output head",
    "--reduce_recompile": "inputs are padded on the host",
    "--regional_compile": "Gaudi compiles a layer at a time",
    "--dynamo_allow_unspec_int_on_nn_module": "set whenever Gaudi compiles",
}


def add_model_flags(parser: argparse.ArgumentParser, positional: bool = False) -> None:
    """With `positional`, the model may be named without its flag."""
    add = parser.add_argument_group("model").add_argument
    if positional:
        add("model", nargs="?", metavar="MODEL", help="the same as --model_name_or_path")
    add("--model_name_or_path", metavar="MODEL", help="a Hub id or a local folder (required)")
    add("--model_revision", default="main", help="the Hub revision (default: main)")
    add("--subfolder", default="", metavar="PATH", help="where the model lies inside its repository or folder")
    add("--tokenizer", metavar="NAME", help="a Hub id or a local folder (default: the adapter's, or the model's)")
    add("--token", help="a Hub access token; it is never printed")
    add("--tok", "--toke", dest="token", help=argparse.SUPPRESS)  # they are short for --token, not --tokenizer
    add("--trust_remote_code", **SWITCH, help="allow the repository's code; a built-in family is still preferred")
    add("--trust_remote_code_tokenizer", **SWITCH, help="allow it for the tokenizer alone")
    add("--bf16", **SWITCH, help="bfloat16 weights in place of float32")
    add("--peft_model", metavar="ADAPTER", help="a LoRA adapter, merged as the weights are loaded")
    add("--quant_config", metavar="FILE_OR_NAME", help="measure for FP8, or run in it (default: QUANT_CONFIG)")
    add("--device", "-d", choices=DEVICES, help="default: hpu if Gaudi's software is installed, else cuda, else cpu")
    add("--verbose", **SWITCH, help="name each capture or compilation, with its shape and cause")

    add = parser.add_argument_group("shapes and cache").add_argument
    add("--batch_size", type=at_least(1), default=1, help="rows that are decoded together (default: 1)")
    add("--bucket_size", type=at_least(-1), default=-1, help="grow the cache by this many positions at a time")
    add("--bucket_internal", **SWITCH, help="allocate the cache whole, and attend to a whole number of buckets")
    add("--reuse_cache", **SWITCH, help="keep the cache between calls")
    add("--max_length", type=at_least(2), help="fix the cache at this many tokens a row (default: what the job needs)")
    add("--prefill_chunk", type=at_least(1), help="the most prompt tokens in one step (default: 2048; 256 on a CPU)")
    add("--prompt_lookup_num_tokens", type=at_least(0), default=0, metavar="N", help="speculate: draft up to N tokens")

    add = parser.add_argument_group("graphs and compilation").add_argument
    add("--use_hpu_graphs", **SWITCH, help="replay steps as graphs; on a CPU, take the tuned path")
    add("--limit_hpu_graphs", **SWITCH, help="capture decode steps only, which saves memory")
    add("--max_graphs", type=at_least(0), help="run further shapes uncaptured once this many graphs are held")
    add("--torch_compile", **SWITCH, help="compile with hpu_backend; elsewhere, the same as --use_hpu_graphs")
    add("--force_static_compile", **SWITCH, help="hpu_backend's option of this name")
    add("--cache_size_limit", type=at_least(1), help="dynamo's limit (default: shapes times layers)")
    add("--dynamo_specialize_float", **SWITCH, help="dynamo's specialize_float")
    add("--recipe_cache", metavar="DIR", help="keep Gaudi's compiled graphs in this folder between runs")

    add = parser.add_argument_group("attention").add_argument
    unset_by_default: dict[str, Any] = SWITCH_OR_VALUE | {"default": None}
    add(
        "--use_flash_attention",
        **unset_by_default,
        help="fused attention in every step (default: only for prompts, on Gaudi); false for none",
    )
    add("--flash_attention_recompute", **SWITCH_OR_VALUE, help="FusedSDPA's low-memory mode, for prompts")
    add("--flash_attention_causal_mask", **SWITCH_OR_VALUE, help="the kernel's causal mode, for prompts")
    add("--flash_attention_fast_softmax", **SWITCH_OR_VALUE, help="FusedSDPA's approximate softmax, for bf16 prompts")
    add("--attn_softmax_bf16", **SWITCH, help="with --bf16 and without fused attention, keep the softmax in bfloat16")
    add("--sdp_on_bf16", **SWITCH, help="allow reduced precision in torch's plain attention")
    add("--attn_implementation", metavar="NAME", help="eager for plain attention, or sdpa for fused")

    add = parser.add_argument_group("several cards").add_argument
    add(
        "--parallel_strategy",
        choices=PARALLEL_STRATEGIES,
        default="none",
        help="none: DeepSpeed; tp: torch alone; ep: whole experts per rank",
    )
    add("--verbose_workers", **SWITCH, help="let every rank print")
    add("--local_rank", type=int, default=0, help="accepted from launchers; LOCAL_RANK decides")

    add = parser.add_argument_group("always in effect").add_argument
    for flag, reason in ALWAYS_IN_EFFECT.items():
        add(flag, **SWITCH, help=reason)
    refused_flags.add_refused_flags(parser)


def read_options(args: argparse.Namespace, **overrides: Any) -> Options:
    """Refuses flags that are unsupported or contradict each other. It does not import torch."""
    refused_flags.refuse_given(args)
    if args.attn_implementation not in (None, "eager", *FUSED_ATTENTION):
        raise InputError(f"--attn_implementation {args.attn_implementation} is not supported. Use eager or sdpa.")
    values = {field.name: getattr(args, field.name) for field in dataclasses.fields(Options) if field.name in args}
    if args.attn_implementation is not None:
        values["use_flash_attention"] = args.use_flash_attention or args.attn_implementation in FUSED_ATTENTION
    values["dtype"] = "bfloat16" if args.bf16 else None
    return Options(**values | overrides)


def model_name(args: argparse.Namespace) -> str:
    names = {getattr(args, "model", None), args.model_name_or_path} - {None}
    if len(names) != 1:
        raise InputError("Name one model, with --model_name_or_path.")
    return str(names.pop())


def start(args: argparse.Namespace, options: Options) -> Startup:
    """Open the device and read the model's config and tokenizer."""
    startup = Startup(
        options,
        model_name(args),
        args.tokenizer,
        subfolder=args.subfolder,
        model_revision=args.model_revision,
        token=args.token,
        trust_remote_code=args.trust_remote_code,
        trust_remote_code_tokenizer=args.trust_remote_code_tokenizer,
    )
    for need, flags in _idle_flags(startup).items():
        logger.warning("No effect here, for lack of %s: %s", need, " ".join(flags))
    return startup


def _idle_flags(startup: Startup) -> dict[str, list[str]]:
    """The flags that were given and cannot act in this run, by what they lack."""
    options, device = startup.options, startup.device
    fused = device.kernels.fuses_attention or device.kernels.fuses_prompts
    bf16, gaudi = options.dtype == "bfloat16", device.name == "hpu"
    needs = {
        "flash_attention_recompute": {"--use_flash_attention": fused, "a Gaudi card": gaudi},
        "flash_attention_causal_mask": {"--use_flash_attention": fused},
        "flash_attention_fast_softmax": {"--use_flash_attention": fused, "a Gaudi card": gaudi, "--bf16": bf16},
        "attn_softmax_bf16": {
            "--bf16": bf16,
            "a separate softmax (attention is fused)": not device.kernels.fuses_attention,
        },
        "limit_hpu_graphs": {"graphs": device.captures},
        "max_graphs": {"graphs": device.captures},
        "force_static_compile": {"hpu_backend": device.compiles},
        "cache_size_limit": {"hpu_backend": device.compiles},
        "dynamo_specialize_float": {"hpu_backend": device.compiles},
        "recipe_cache": {"a Gaudi card": gaudi},
    }
    idle: dict[str, list[str]] = {}
    for name, conditions in needs.items():
        lacking = next((need for need, is_met in conditions.items() if not is_met), None)
        if lacking and getattr(options, name) is not None and getattr(options, name) is not False:
            idle.setdefault(lacking, []).append(f"--{name}")
    if options.parallel_strategy != "none" and startup.group.size == 1:
        idle["several ranks"] = ["--parallel_strategy"]
    return idle
