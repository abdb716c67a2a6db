"""Tiny checkpoints that embed or rerank, and what plain transformers makes of them."""

import json
import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from optimum_gen.diagnostics.tiny import tiny_model

SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
WORDS = [f"w{number}" for number in range(100)]
ENCODERS = ("bert", "roberta", "xlm-roberta")
LONGEST = 64


def texts_of(lengths, seed=0):
    """Texts of so many words. The tokenizer adds two tokens to each."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=length)) for length in lengths]


def word_tokenizer(has_token_types):
    vocabulary = {word: index for index, word in enumerate(SPECIAL + WORDS)}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    names = ["input_ids", "token_type_ids", "attention_mask"] if has_token_types else ["input_ids", "attention_mask"]
    special = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), SPECIAL, strict=True))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=LONGEST, model_input_names=names, **special
    )


def save_model(folder, model_type, labels=None):
    """Saves a model without a head or, with `labels`, a classifier. Returns it."""
    if model_type in ENCODERS:
        sizes = {"hidden_size": 48, "intermediate_size": 72, "num_attention_heads": 4, "num_hidden_layers": 2}
        config = AutoConfig.for_model(model_type, vocab_size=104, max_position_embeddings=66, pad_token_id=1, **sizes)
    else:
        causal = tiny_model(model_type)
        config = causal.config
        config.pad_token_id = 1
    torch.manual_seed(0)
    if labels:
        config.num_labels = labels
        model = AutoModelForSequenceClassification.from_config(config, attn_implementation="eager")
    else:
        model = AutoModel.from_config(config) if model_type in ENCODERS else causal.base_model
    if labels or model_type in ENCODERS:
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.1 * torch.randn_like(parameter)
    model.eval().save_pretrained(folder)
    word_tokenizer(has_token_types=model_type == "bert").save_pretrained(folder)
    if labels or model_type in ENCODERS:
        return model
    return model.model if model is causal else model  # some base models still have the head


def add_modules(folder, pooling, normalize=True):
    """Writes the files that sentence-transformers 2 would have."""
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), *([("Normalize", "2_Normalize")] if normalize else [])]
    entries = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(modules)
    ]
    (folder / "modules.json").write_text(json.dumps(entries))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({"word_embedding_dimension": 48, **pooling}))


@torch.no_grad()
def plain_embeddings(model, texts):
    """Each text alone: an encoder's mean state, or a decoder's last."""
    tokenizer, is_encoder = word_tokenizer(False), model.config.model_type in ENCODERS
    states = [model(torch.tensor([tokenizer.encode(text)]), use_cache=False).last_hidden_state[0] for text in texts]
    return torch.stack([each.mean(0) if is_encoder else each[-1] for each in states])


@torch.no_grad()
def plain_scores(model, query, documents):
    tokenizer = word_tokenizer(model.config.model_type == "bert")
    pairs = [tokenizer([(query, document)], return_tensors="pt") for document in documents]
    return torch.cat([model(**pair).logits[0] for pair in pairs]).sigmoid()


def assert_close(actual, expected):
    torch.testing.assert_close(torch.tensor(actual), torch.as_tensor(expected), atol=1e-4, rtol=0)
