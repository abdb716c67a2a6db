"""Tiny checkpoints on disk, with a tokenizer, and the names of the real ones."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from optimum_gen.diagnostics.tiny import tiny_model

ROOT = Path(__file__).resolve().parents[2]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<user>", "<assistant>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def byte_tokenizer(words=()):
    """One token per byte, after the special tokens; EOS is 2. Each of `words` decodes from one more token."""
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens += [spell.pre_tokenize_str(word)[0][0] for word in words]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(dict.fromkeys(tokens))}, merges=[]))
    backend.pre_tokenizer, backend.decoder = spell, decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def save_tiny(folder, model_type="llama", variant=None, **overrides):
    """Writes a tiny checkpoint that takes text, and returns its model."""
    tokenizer = byte_tokenizer()
    model = tiny_model(model_type, variant, **{"vocab_size": len(tokenizer), **overrides})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def save_starcoder2_48_heads(folder):
    """StarCoder2-15b's head layout: 48 query heads and 4 KV heads."""
    heads = {"hidden_size": 384, "num_attention_heads": 48, "num_key_value_heads": 4}
    return save_tiny(
        folder, "starcoder2", **heads, intermediate_size=500, sliding_window=64, max_position_embeddings=512
    )
