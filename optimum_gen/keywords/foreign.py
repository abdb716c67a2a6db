"""What vLLM, OpenAI and transformers call our options, for the advice in a refusal.

A flag of vLLM's that means exactly the same is declared with its option, and the commands accept it.
"""

import difflib
import re
from collections.abc import Collection, Iterable

from optimum_gen.errors import InputError

CARD_COUNTS = ("tensor_parallel_size", "tp", "tp_size", "tp_plan", "num_shard", "num_gpus", "nproc_per_node")
# Each is given only where the options that it names exist. In Python they lose their hyphens.
ADVICE = {
    "Use --max_length.": ("max_model_len", "max_seq_len", "max_total_tokens"),
    "Use --batch_size.": ("max_num_seqs", "max_batch_size"),
    "Use --prefill_chunk.": ("max_num_batched_tokens",),
    "Use --dtype.": ("dtype", "torch_dtype"),
    "Use --model_revision.": ("revision",),
    "Use --token.": ("hf_token", "use_auth_token"),
    "Use --device. For several cards, start the script with gaudi_spawn.py.": ("device_map", "max_memory"),
    "Use --world_size.": CARD_COUNTS,
    "Set --parallel_strategy to ep.": ("enable_expert_parallel",),
    "Use --use_flash_attention.": ("attn_implementation", "use_flash_attention_2"),
    "A quantized checkpoint needs no option. For a plain one, use --quantize, or --quant_config for FP8.": (
        *("quantization", "q", "quantization_config", "load_in_8bit", "load_in_4bit"),
    ),
    "Use --quant_config for an FP8 cache.": ("kv_cache_dtype", "calculate_kv_scales"),
    "Use --lora_modules NAME=PATH alone.": ("enable_lora", "max_loras", "max_lora_rank"),
    "Drop it: tools always work, in the template's format or in --tool_format.": (
        *("enable_auto_tool_choice", "tool_call_parser"),
    ),
    "Use --prefix_caching.": ("enable_prefix_caching",),
    "Use --page_size.": ("block_size",),
    "Use --cache_tokens to size the cache.": ("num_gpu_blocks_override", "kv_cache_memory_bytes"),
    "Use --memory_utilization.": ("gpu_memory_utilization",),
    "Drop it: a preempted sequence is prefilled again.": ("swap_space", "preemption_mode"),
    "Use --max_images.": ("limit_mm_per_prompt",),
    "Use --disk_offload.": ("cpu_offload_gb",),
    "Use --peft_model.": ("adapter_name", "adapter_kwargs"),
    "Use --assistant_model, --use_mtp or --prompt_lookup_num_tokens.": (
        *("speculative_config", "speculative_model", "draft_model"),
    ),
    "Use --num_assistant_tokens, or --prompt_lookup_num_tokens.": ("num_speculative_tokens", "num_draft_tokens"),
    "Use --max_input_tokens.": ("truncate_prompt_tokens",),
    "Use --ignore_generation_config, with names of settings or all.": (
        *("generation_config", "override_generation_config"),
    ),
    "Use --prompt_file.": ("input_file",),
    "Use --max_new_tokens.": ("max_tokens", "max_completion_tokens", "max_gen_toks", "tokens_to_generate"),
    "Use --max_new_tokens, which does not count the prompt.": ("max_length",),
    "Use --min_new_tokens.": ("min_tokens", "min_length"),
    "Use --end_strings.": ("stop", "stop_strings", "stop_sequence", "stop_sequences", "until"),
    "Use --end_strings, which may name special tokens.": ("stop_token_ids", "eos_token_id"),
    "Use --json_schema, --regex, --choices or --grammar.": ("response_format", "structured_outputs", "guided_decoding"),
    "Use --logit_bias.": ("sequence_bias",),
    "Use --include_end_string.": ("include_stop_str_in_output",),
    "Use --num_return_sequences.": ("n", "best_of"),
    "Use --num_beams.": ("use_beam_search", "beam_width"),
    "Use --bad_words.": ("bad_words_ids", "suppress_tokens"),
    "Use --no-use_hpu_graphs.": ("enforce_eager",),
    "Drop it: graphs are the default, and --torch_compile compiles.": ("compilation_config",),
    "Drop it: long prompts are always read in chunks, of --prefill_chunk.": ("enable_chunked_prefill",),
    "Set the variable HF_HUB_CACHE.": ("cache_dir", "download_dir"),
    "Set the variable HF_HUB_OFFLINE=1.": ("local_files_only",),
    "Drop it: this is always so.": ("low_cpu_mem_usage", "use_cache", "use_safetensors", "weights_only"),
}
# vLLM's server flags that ask for what is always so here, with the values that do. None is any, and () a switch.
NEEDLESS_IN_SERVER: dict[str, tuple[str, ...] | None] = {
    # The chat template says how a model calls tools and reasons.
    "--enable_auto_tool_choice": (),
    "--tool_call_parser": None,
    "--enable_reasoning": (),
    "--reasoning_parser": None,
    "--chat_template_content_format": ("auto",),
    # The adapters that are given decide their number and rank.
    "--enable_lora": (),
    "--max_loras": None,
    "--max_cpu_loras": None,
    "--max_lora_rank": None,
    # The engine
    "--enable_chunked_prefill": (),
    "--scheduling_policy": ("priority",),
    "--kv_cache_dtype": ("auto",),
    "--load_format": ("auto", "safetensors"),
    "--tokenizer_mode": ("auto",),
    "--runner": ("auto",),
    "--pipeline_parallel_size": ("1",),
    "-pp": ("1",),
    "--distributed_executor_backend": ("mp",),
    # HTTP and the log
    "--enable_request_id_headers": (),
    "--enable_tokenizer_info_endpoint": (),
    "--disable_fastapi_docs": (),
    "--enable_log_requests": (),
    "--disable_log_requests": (),
    "--disable_uvicorn_access_log": (),
    "--uvicorn_log_level": None,
}
IN_PYTHON = {
    "Use use_hpu_graphs=False.": ("enforce_eager",),
    "Use model_revision, with from_pretrained.": ("revision", "model_revision"),
    "Use token, with from_pretrained.": ("hf_token", "use_auth_token", "token"),
    "Give it to from_pretrained.": ("subfolder", "trust_remote_code", "trust_remote_code_tokenizer"),
    "Start the script with gaudi_spawn.py --world_size N.": CARD_COUNTS,
    "Give tokenizer a tokenizer that you loaded.": ("tokenizer_mode", "tokenizer_revision", "use_fast"),
    "Give it to SamplingParams.": ("seed", "temperature", "top_p", "top_k", "do_sample", "max_new_tokens"),
    "Give it to the Generator.": ("prompt_lookup_num_tokens", "assistant_model", "num_assistant_tokens", "use_mtp"),
    "Give Generator a model that you loaded with it.": ("config", "hf_overrides", "rope_scaling", "variant"),
    "Use logprobs and top_logprobs.": ("output_scores", "output_logits"),
    "Use Generator.score.": ("prompt_logprobs",),
    "Give the Generator adapters={name: folder}, and SamplingParams adapter=name.": (
        *("lora_modules", "lora_request", "enable_lora"),
    ),
    "Use Generator.stream.": ("stream", "streamer"),
    "Drop it: it is not needed.": ("pad_token_id", "return_dict_in_generate", "attention_mask"),
}


def advice_for(name: str, known: Collection[str]) -> list[str]:
    return [
        text for text, names in ADVICE.items() if name in names and set(re.findall(r"--([\w-]+)", text)) <= set(known)
    ]


def refuse_unknown(given: Iterable[str], known: Collection[str], complaint: str) -> None:
    for name in sorted(set(given) - set(known)):
        advice = [text.replace("--", "") for text in advice_for(name, known)]
        advice += [text for text, names in IN_PYTHON.items() if name in names]
        advice += [f"Did you mean {near!r}?" for near in difflib.get_close_matches(name, known, n=1, cutoff=0.8)]
        raise InputError(" ".join([f"{complaint} {name!r}.", *advice[:1]]))
