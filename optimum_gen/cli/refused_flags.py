"""optimum-habana's flags that have no counterpart here. Each is refused with what to use instead."""

import argparse
from typing import NamedTuple

from optimum_gen.errors import InputError

FP8 = "Use the original checkpoint, with QUANT_CONFIG for FP8."
FP8_AT_LOAD = "FP8 weights are made at each load: keep the measurements, and set QUANT_CONFIG."


class Refusal(NamedTuple):
    advice: str
    harmless: str | None = None  # optimum-habana's default, which asks for nothing


REFUSED = {
    "--book_source": Refusal("Pass text with --prompt, or set a prompt length with --simulate_dyn_prompt."),
    "--input_embeds": Refusal("Drop it: prompts go in as token ids, with the same result."),
    "--penalty_alpha": Refusal("transformers dropped contrastive search. Use --do_sample or --repetition_penalty."),
    "--force_words": Refusal("transformers dropped constrained search. Put the words in --prompt."),
    "--assistant_model": Refusal("Use --prompt_lookup_num_tokens, which drafts without a second model."),
    "--use_flex_attention": Refusal("Use --use_flash_attention."),
    "--attn_batch_split": Refusal("Use --prefill_chunk to bound a prompt step.", "1"),
    "--decode_attn_batch_split": Refusal("Use a smaller --batch_size to bound a decode step.", "1"),
    "--mlcommons_dataset": Refusal("A pickle can run code. Export its prompts, and use --prompt_file."),
    "--const_serialization_path": Refusal("Use --recipe_cache to keep compiled graphs on disk."),
    "--csp": Refusal("Use --recipe_cache to keep compiled graphs on disk."),
    "--disk_offload": Refusal("Drop it: weights go from the file to the device one at a time."),
    "--save_quantized_model_with_inc": Refusal(FP8_AT_LOAD),
    "--saved_model_path": Refusal(FP8_AT_LOAD, "inc_quantized_model"),
    "--load_quantized_model": Refusal(FP8),
    "--load_quantized_model_with_inc": Refusal(FP8),
    "--local_quantized_inc_model_path": Refusal(FP8),
    "--load_quantized_model_with_autogptq": Refusal(FP8),
    "--load_quantized_model_with_autoawq": Refusal(FP8),
    "--quantize_with_bnb": Refusal(FP8),
    "--pt2e_path": Refusal(FP8),
    "--pt2e_save": Refusal(FP8),
    "--pt2e_quant_dtype": Refusal(FP8, "fp8_143"),
    "--fp8": Refusal(FP8),
    "--kv_cache_fp8": Refusal(FP8),
}


def add_refused_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("refused, each with a message that says what to use", " ".join(REFUSED))
    for flag in REFUSED:
        group.add_argument(flag, nargs="*", default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def refuse_given(args: argparse.Namespace) -> None:
    for flag, refusal in REFUSED.items():
        values = getattr(args, flag.removeprefix("--"), None)
        if values is not None and values != [refusal.harmless]:
            raise InputError(f"{flag} is not supported. {refusal.advice}")
