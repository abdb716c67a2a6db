"""optimum-habana's flags that have no counterpart here. Each is refused with what to use instead."""

import argparse

from optimum_gen.errors import InputError

INSTEAD = {
    "Pass text with --prompt, or set a prompt length with --simulate_dyn_prompt.": ("--book_source",),
    "Drop it: prompts go in as token ids, with the same result.": ("--input_embeds",),
    "transformers dropped contrastive search. Use --do_sample or --repetition_penalty.": ("--penalty_alpha",),
    "transformers dropped constrained search. Put the words in --prompt.": ("--force_words",),
    "Use --use_flash_attention.": ("--use_flex_attention",),
    "Use --prefill_chunk to bound a prompt step.": ("--attn_batch_split",),
    "Use a smaller --batch_size to bound a decode step.": ("--decode_attn_batch_split",),
    "A pickle can run code. Export its prompts, and use --prompt_file.": ("--mlcommons_dataset",),
    "Use --recipe_cache to keep compiled graphs on disk.": ("--const_serialization_path", "--csp"),
    "Such a model is a pickle without a config. Save it with format='huggingface', and name that folder.": (
        "--local_quantized_inc_model_path",
    ),
    "Use the original checkpoint, with QUANT_CONFIG for FP8.": (
        *("--pt2e_path", "--pt2e_save", "--pt2e_quant_dtype", "--fp8", "--kv_cache_fp8"),
    ),
}
REFUSED = {flag: advice for advice, flags in INSTEAD.items() for flag in flags}
# optimum-habana's defaults, which ask for nothing.
HARMLESS = dict.fromkeys(("--attn_batch_split", "--decode_attn_batch_split"), "1")
HARMLESS |= {"--pt2e_quant_dtype": "fp8_143"}


def add_refused_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("refused, each with a message that says what to use", " ".join(REFUSED))
    for flag in REFUSED:
        group.add_argument(flag, nargs="*", default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def refuse_given(args: argparse.Namespace) -> None:
    for flag, advice in REFUSED.items():
        if getattr(args, flag.removeprefix("--"), None) not in (None, [HARMLESS.get(flag)]):
            raise InputError(f"{flag} is not supported. {advice}")
