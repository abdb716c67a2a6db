"""What other runners call our flags. They are not accepted, since few of them mean exactly the same."""

from collections.abc import Collection

SEVERAL_CARDS = "Use `optimum-gen spawn --world_size N` in front of the command."
OURS = {
    "--max_model_len": "--max_length",
    "--max_seq_len": "--max_length",
    "--max_total_tokens": "--max_length",
    "--max_tokens": "--max_new_tokens",
    "--min_tokens": "--min_new_tokens",
    "--max_num_seqs": "--batch_size",
    "--max_num_batched_tokens": "--prefill_chunk",
    "--dtype": "--bf16",
    "--torch_dtype": "--bf16",
    "--revision": "--model_revision",
    "--hf_token": "--token",
    "--stop": "--end_strings",
    "--stop_sequence": "--end_strings",
    "--stop_strings": "--end_strings",
    "--include_stop_str_in_output": "--include_end_string",
    "--truncate_prompt_tokens": "--max_input_tokens",
    "--enable_lora": "--peft_model",
    "--lora_modules": "--peft_model",
    "--quantization": "--quant_config",
    "--kv_cache_dtype": "--quant_config",
    "--speculative_config": "--prompt_lookup_num_tokens",
    "--num_speculative_tokens": "--prompt_lookup_num_tokens",
    "--enable_expert_parallel": "--parallel_strategy ep",
    "--device_map": "--device",
    "--input_file": "--prompt_file",
    **dict.fromkeys(("--tensor_parallel_size", "-tp", "--num_shard", "--num_gpus", "--nproc_per_node"), "--world_size"),
}
NEEDLESS = {
    "--enforce_eager": "graphs are used only with --use_hpu_graphs or --torch_compile",
    "--gpu_memory_utilization": "--batch_size and --max_length set the cache's size",
    "--enable_chunked_prefill": "long prompts are always read in chunks, of --prefill_chunk",
}


def advice(flag: str, known: Collection[str]) -> str | None:
    """For a flag that is spelled with underscores, in a command that has the flags `known`."""
    if flag in NEEDLESS:
        return f"Drop it: {NEEDLESS[flag]}."
    if (ours := OURS.get(flag)) is None:
        return None
    if ours.split()[0] in known:
        return "Use --bf16 for bfloat16; float32 is the default." if ours == "--bf16" else f"Use {ours}."
    if ours == "--world_size":
        return SEVERAL_CARDS
    if "--model_args" in known:
        return "Model settings go in --model_args, as in dtype=bfloat16,max_length=4096; sampling in --gen_kwargs."
    return None
