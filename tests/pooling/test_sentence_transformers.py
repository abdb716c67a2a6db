"""Embeddings and scores against sentence-transformers, from the files that it reads and writes."""

import json

import pytest
import torch

from optimum_gen import Generator
from optimum_gen.model.config_fields import IS_TRANSFORMERS_4
from support.pooling import add_modules, assert_close, save_model, texts_of

if IS_TRANSFORMERS_4:
    pytest.skip("sentence-transformers needs transformers 5", allow_module_level=True)

from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

TEXTS = [*texts_of([5, 90, 0, 17, 1, 40]), "  W3 w4\n"]
PROSE = [
    "How many people live in Berlin?",
    "Berlin has about 3.7 million inhabitants, which makes it Germany's largest city.",
    "",
    " Crème brûlée, 寿司 and [SEP] are hard to tokenize. ",
    "A kettle boils water. " * 150,
]


def load(name):
    return Generator.from_pretrained(name, device="cpu")


@pytest.mark.parametrize(
    "switches",
    [["cls_token"], ["mean_tokens"], ["lasttoken"], ["weightedmean_tokens", "mean_sqrt_len_tokens", "max_tokens"]],
)
def test_older_files(tmp_path, switches):
    save_model(tmp_path, "bert")
    add_modules(tmp_path, {f"pooling_mode_{name}": True for name in switches}, normalize=len(switches) == 1)
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 32, "do_lower_case": True}))
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    assert_close(load(tmp_path).embed(TEXTS, truncate=True), expected)


@pytest.mark.parametrize(("model_type", "size"), [("xlm-roberta", 48), ("qwen3", 64)])
def test_saved_modules_with_prompts_and_a_dense_layer(tmp_path, model_type, size):
    save_model(tmp_path / "plain", model_type)
    pooling = Pooling(size, ("weightedmean", "cls"), include_prompt=False)
    modules = [Transformer(str(tmp_path / "plain")), pooling, Dense(2 * size, 24), Normalize()]
    prompts = {"query": "w7 w8 ", "document": "w9 "}
    reference = SentenceTransformer(modules=modules, prompts=prompts, default_prompt_name="document", device="cpu")
    reference.save(str(tmp_path / "saved"), create_model_card=False)
    generator = load(tmp_path / "saved")
    assert_close(generator.embed(TEXTS, truncate=True), reference.encode(TEXTS))
    expected = reference.encode(TEXTS, prompt_name="query", truncate_dim=8, normalize_embeddings=True)
    assert_close(generator.embed(TEXTS, truncate=True, prompt_name="query", dimensions=8), expected)


def test_a_saved_truncate_dim(tmp_path):
    save_model(tmp_path / "plain", "xlm-roberta")
    modules = [Transformer(str(tmp_path / "plain")), Pooling(48, "mean"), Normalize()]
    saved = str(tmp_path / "saved")
    SentenceTransformer(modules=modules, truncate_dim=8, device="cpu").save(saved, create_model_card=False)
    expected = SentenceTransformer(saved, device="cpu").encode(TEXTS)
    assert expected.shape[1] == 8
    assert_close(load(saved).embed(TEXTS, truncate=True), expected)


@pytest.mark.parametrize(("model_type", "activation"), [("bert", None), ("roberta", torch.nn.Tanh()), ("llama", None)])
def test_saved_cross_encoders(tmp_path, model_type, activation):
    save_model(tmp_path / "plain", model_type, labels=1)
    reference = CrossEncoder(str(tmp_path / "plain"), activation_fn=activation, device="cpu")
    reference.save(str(tmp_path / "saved"), create_model_card=False)
    expected = reference.predict([(TEXTS[5], text) for text in TEXTS])
    assert_close(load(tmp_path / "saved").rerank(TEXTS[5], TEXTS, truncate=True), expected)


@pytest.mark.slow
def test_real_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    generator, expected = load(name), SentenceTransformer(name, device="cpu").encode(PROSE)
    assert_close(generator.embed(PROSE, truncate=True), expected)
    assert_close(generator.embed(PROSE[1]), expected[1:2])


@pytest.mark.slow
def test_real_scores():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    expected = CrossEncoder(name, device="cpu").predict([(PROSE[0], text) for text in PROSE])
    assert_close(load(name).rerank(PROSE[0], PROSE, truncate=True), expected)
