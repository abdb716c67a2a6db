"""Reads the record of a job that an earlier release began. Nothing else knows what those releases wrote."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING, Any

from optimum_gen.options import QUANTIZED_KINDS

if TYPE_CHECKING:
    from optimum_gen.loading.checkpoint import Checkpoint

FORMAT_VERSION = 2

# What a flag that was left out meant in format 1, where it now means something else.
OLD_DEFAULTS = {"max_new_tokens": 100, "num_beams": 1, "default_top_k": 0}
# The settings of a generation config that those releases did not apply, to any job and to OpenAI's requests.
UNAPPLIED = (
    "begin_suppress_tokens,constraints,diversity_penalty,dola_layers,encoder_no_repeat_ngram_size,"
    "encoder_repetition_penalty,epsilon_cutoff,eta_cutoff,exponential_decay_length_penalty,force_words_ids,"
    "forced_bos_token_id,forced_eos_token_id,guidance_scale,max_length,max_time,min_length,num_beam_groups,num_beams,"
    "num_return_sequences,penalty_alpha,renormalize_logits,sequence_bias,stop_strings,token_healing,top_h,typical_p,"
    "watermarking_config"
)
UNAPPLIED_TO_CALLS = f"{UNAPPLIED},max_new_tokens,min_new_tokens,min_p,repetition_penalty,temperature,top_k,top_p"
# The settings that came after the first release, at the values that act as it did.
ADDED_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(
        ("tokenizer", "chat_template", "adapter", "logit_bias", "json_schema", "regex", "choices", "grammar")
    ),
    "subfolder": "",
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "stop_token_ids": [],
    "skip_special_tokens": True,
}
# Format 1 hashed only samples of the tensors for these parts of a fingerprint.
SAMPLED = "sampled "
SAMPLED_PARTS = ("weights", "adapter", "adapters (see --lora_modules)")
SAMPLE_RUNS, SAMPLE_RUN_LENGTH = 4096, 16384


def migrate(header: dict[str, Any], has_calls: bool) -> dict[str, Any]:
    """The first line of a journal, or an origin file, in today's format. Anything but format 1 is returned as it is.

    `has_calls` says whether the job answers an OpenAI batch file.
    """
    settings, parts = header.get("settings"), header.get("fingerprint", {})
    if header.get("format_version") != 1 or not isinstance(settings, dict) or not isinstance(parts, dict):
        return header
    settings, parts = dict(settings), dict(parts)
    dtype = "bfloat16" if settings.pop("bf16", False) else None
    ignored = UNAPPLIED_TO_CALLS if has_calls else UNAPPLIED
    migrated: dict[str, Any] = {"format_version": FORMAT_VERSION}
    migrated["settings"] = ADDED_SETTINGS | settings | {"dtype": dtype, "ignore_generation_config": ignored}

    if precision := str(parts.pop("precision (see --bf16)", "")).split():
        dtype, *others = precision
        parts = {SAMPLED + name if name in SAMPLED_PARTS else name: value for name, value in parts.items()}
        parts["--dtype"] = dtype
        parts["--quantize"] = next((name for name in others if name in QUANTIZED_KINDS), None)
        parts["approximating flags"] = " ".join(f"--{name}" for name in others if name not in QUANTIZED_KINDS) or None
        migrated["fingerprint"] = parts
    else:  # the first release, in which a record's field was a setting only if a flag had its name
        migrated |= {"fingerprint": {}, "setting_fields": sorted(settings), "own_settings": None}

    # Both releases had the defaults that optimum-habana's scripts still have.
    migrated["default_options"] = {"habana_defaults": True, "dtype": dtype, "ignore_generation_config": ignored}
    migrated["default_flags"] = OLD_DEFAULTS
    return header | migrated


def digest_samples(checkpoint: Checkpoint) -> str:
    """Format 1's digest of weights: some 64 million values, in runs that are spread over every tensor."""
    digest, names = hashlib.sha256(), sorted(checkpoint.names())
    runs = max(1, SAMPLE_RUNS // max(1, len(names)))
    for name in names:
        tensor = checkpoint.tensor(name)
        digest.update(f"{name} {list(tensor.shape)}".encode())
        values = tensor.reshape(-1)
        stride = max(SAMPLE_RUN_LENGTH, len(values) // runs)
        for start in [*range(0, len(values) - SAMPLE_RUN_LENGTH, stride), -SAMPLE_RUN_LENGTH]:
            digest.update(values[start:][:SAMPLE_RUN_LENGTH].float().numpy().tobytes())
    return digest.hexdigest()[:16]
