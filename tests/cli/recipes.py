"""The flags of each recipe in the README of optimum-habana's text-generation example, as of its release 1.21."""

from dataclasses import dataclass

EVAL = "run_lm_eval"
GRAPHS = "--use_hpu_graphs --use_kv_cache"
BF16 = f"{GRAPHS} --bf16"
BUCKETS = "--bucket_size=128 --bucket_internal"
FLASH = "--use_flash_attention --flash_attention_recompute"
CAUSAL = f"{FLASH} --flash_attention_causal_mask"
GPT2 = f"{GRAPHS} --max_new_tokens 100 --sdp_on_bf16"
DEEPSEEK = f"{BF16} --trim_logits --batch_size 1 --prompt 'DeepSpeed is a machine learning framework'"
R1 = f"{DEEPSEEK} --trust_remote_code_tokenizer --parallel_strategy ep"
MIXTRAL = f"{BF16} --limit_hpu_graphs --bucket_size 128"
LARGE_MEASURE = f"{BF16} {CAUSAL} -o acc.txt --trim_logits --batch_size 1 --reuse_cache --trust_remote_code"
LARGE_FP8 = f"{BF16} {CAUSAL} --limit_hpu_graphs --max_new_tokens 2048 --reuse_cache --trim_logits"
SMALL_FP8 = f"{BF16} --max_new_tokens 100 --batch_size 1 --reuse_cache"
LOADING = f"{BF16} {BUCKETS} --trim_logits --batch_size 1 --attn_softmax_bf16"
FOUR_BITS = f"{LOADING} --limit_hpu_graphs --max_new_tokens 128"
LLAMA_70B = f"{BF16} --attn_softmax_bf16 --trim_logits --limit_hpu_graphs"
SAVING = (
    f"{LLAMA_70B} {FLASH} --reuse_cache --batch_size 1 --max_new_tokens 128 --max_input_tokens 128 "
    "--save_quantized_model_with_inc --saved_model_path saved"
)


@dataclass(frozen=True)
class Recipe:
    """`model` is a model type, and for a quantized checkpoint also `/` and its layout. A refusal names `instead`."""

    model: str
    flags: str
    script: str = "run_generation"
    cards: int = 1
    quant_config: str = ""
    instead: str = ""
    needs_one_card: bool = False  # so it is refused as it stands


# Each list runs in one folder, since a later recipe reads what an earlier one has measured.
RECIPES = {
    "one_prompt": [Recipe("gpt2", f"{GPT2} --do_sample --prompt 'Here is my prompt'")],
    "two_prompts": [Recipe("gpt2", f"{GPT2} --do_sample --batch_size 2 --prompt 'Hello world' 'How are you?'")],
    "assistant": [
        Recipe(
            "gpt2",
            f"{GPT2} --assistant_model model --batch_size 1 --num_return_sequences 1 --temperature 0 "
            "--prompt 'Alice and Bob'",
        )
    ],
    "bloom": [Recipe("bloom", f"{GPT2} --batch_size 1", cards=8)],
    "llama_405b": [
        Recipe(
            "llama",
            f"{BF16} --max_new_tokens 2048 --batch_size 1 --do_sample --use_flash_attention "
            "--flash_attention_causal_mask",
            cards=8,
        )
    ],
    "deepseek_bf16": [Recipe("deepseek_v3", f"{DEEPSEEK} --parallel_strategy ep", cards=16)],
    "moonlight": [Recipe("deepseek_v3", f"{DEEPSEEK} --trust_remote_code_tokenizer")],
    "starcoder": [Recipe("gpt_bigcode", f"{GPT2} --batch_size 1 --bf16")],
    "dataset": [Recipe("gpt2", f"{GPT2} --batch_size 2 --bf16 --dataset_name news.jsonl --column_name content")],
    "mlcommons": [
        Recipe(
            "mixtral",
            f"{MIXTRAL} --max_new_tokens 1024 --max_input_tokens 2048 --batch_size 8 --reuse_cache --bucket_internal "
            "--mlcommons_dataset data.pkl --dataset_name mlcommons --n_iterations 1 --warmup 1 --output_dir .",
            instead="--prompt_file",
        )
    ],
    "peft": [
        Recipe(
            "llama",
            f"{BF16} --batch_size 1 --max_new_tokens 26 --prompt 'SQL Query:' --peft_model adapter --sdp_on_bf16",
        )
    ],
    "beams": [
        Recipe(
            "qwen2",
            f"{BF16} {BUCKETS} --trim_logits --use_flash_attention --max_input_tokens 128 --max_new_tokens 128 "
            "--batch_size 4 --limit_hpu_graphs --reuse_cache --num_beams 3",
        )
    ],
    "compiled_tensor_parallel": [
        Recipe(
            "llama",
            f"{BUCKETS} {FLASH} --trim_logits --use_kv_cache --attn_softmax_bf16 --bf16 --batch_size 220 "
            "--max_input_tokens 2048 --max_new_tokens 2048 --torch_compile --parallel_strategy=tp",
            cards=8,
        )
    ],
    "mixtral_fp8": [
        Recipe("mixtral", f"{MIXTRAL} --max_new_tokens 128 --batch_size 1", quant_config="maxabs_measure"),
        Recipe("mixtral", f"{MIXTRAL} --max_new_tokens 2048 --batch_size 16", quant_config="maxabs_quant_mixtral"),
    ],
    "falcon_fp8": [
        Recipe("falcon", LARGE_MEASURE, EVAL, 8, "maxabs_measure_include_outputs"),
        Recipe("falcon", f"{LARGE_FP8} --max_input_tokens 128 --batch_size 110", cards=8, quant_config="maxabs_quant"),
    ],
    "large_llama_fp8": [
        Recipe("llama", LARGE_MEASURE, EVAL, 8, "maxabs_measure_include_outputs"),
        Recipe("llama", f"{LARGE_FP8} --max_input_tokens 2048 --batch_size 2", cards=8, quant_config="maxabs_quant"),
        Recipe("llama", SAVING, cards=2, quant_config="maxabs_quant", needs_one_card=True),
    ],
    "llama_fp8": [
        Recipe("llama", f"{SMALL_FP8} --trim_logits -o acc.json --trust_remote_code", EVAL, 1, "maxabs_measure"),
        Recipe("llama", f"{SMALL_FP8} --trim_logits", quant_config="maxabs_quant"),
        Recipe("llama", SAVING, quant_config="maxabs_quant"),  # as the manual advises, on one card
        Recipe(
            "llama",
            f"{LLAMA_70B} {BUCKETS} {FLASH} --max_new_tokens 2048 --max_input_tokens 2048 --batch_size 1 "
            "--disk_offload",
            quant_config="maxabs_quant",
        ),
    ],
    "gemma_fp8": [
        Recipe("gemma", f"{SMALL_FP8} --sdp_on_bf16", quant_config="maxabs_measure"),
        Recipe("gemma", f"{SMALL_FP8} --sdp_on_bf16", quant_config="maxabs_quant_gemma"),
    ],
    "deepseek_fp8": [
        Recipe("deepseek_v3/FP8 blocks", f"{R1} --sdp_on_bf16", cards=8),
        Recipe("deepseek_v3/FP8 blocks", R1, cards=8, quant_config="maxabs_measure_deepseek_fp8"),
        Recipe(
            "deepseek_v3/FP8 blocks",
            f"{R1} --warmup 1 --n_iterations 1",
            cards=8,
            quant_config="maxabs_quant_deepseek_fp8",
        ),
    ],
    "fp8_checkpoint": [Recipe("llama/FP8", f"{LOADING} {FLASH} -o acc.txt --load_quantized_model_with_inc", EVAL, 2)],
    "uint4_checkpoint": [Recipe("llama/GPTQ", f"{LOADING} -o acc.txt --load_quantized_model_with_inc", EVAL)],
    "local_inc_checkpoint": [
        Recipe("llama", f"{LOADING} -o acc.txt --local_quantized_inc_model_path inc", EVAL, instead="huggingface")
    ],
    "book": [
        Recipe(
            "llama",
            f"{LLAMA_70B} {BUCKETS} {CAUSAL} --batch_size 8 --max_input_tokens 40960 --max_new_tokens 5120 "
            "--book_source",
            cards=8,
            instead="--simulate_dyn_prompt",
        )
    ],
    "gptq": [Recipe("llama/GPTQ", f"{FOUR_BITS} --load_quantized_model_with_autogptq")],
    "awq": [Recipe("llama/AWQ", f"{FOUR_BITS} --load_quantized_model_with_autoawq")],
    "moonlight_mmlu": [
        Recipe(
            "deepseek_v3",
            f"{BF16} --tasks mmlu_abstract_algebra --system_instruction 'Think.' --buckets=256 --batch_size=1 "
            "--trust_remote_code -o mmlu.json",
            EVAL,
        )
    ],
    "piqa": [Recipe("llama", f"{BF16} --batch_size=1 --tasks piqa -o eval.json", EVAL)],
}


def runnable(on_several_cards, compiled=False):
    """The names of the lists that one child process can run, since its mode and its ranks are fixed."""
    return [
        name
        for name, [first, *_] in RECIPES.items()
        if not first.instead and (first.cards > 1, "--torch_compile" in first.flags) == (on_several_cards, compiled)
    ]
