"""Embeddings and scores on the stand-in. After warm-up, no batch builds anything."""

import random
import tempfile

import torch
from gaudi_standin import stats

from optimum_gen import Generator
from support.pooling import assert_close, plain_embeddings, plain_scores, save_model, texts_of

CARD = {"device": "hpu", "dtype": "float32"}


def warmed_up(folder, **options):
    generator = Generator.from_pretrained(folder, **CARD, **options)
    with stats.counting() as added:
        generator.warm_up()
    assert generator.graphs_built > 0 == added["cpu_fallbacks"] == added["graph_view_writes"], added
    return generator


def check_embeddings(model_type, counts, **options):
    rng = random.Random(0)
    batches = [texts_of([rng.randint(0, 62) for _ in range(count)]) for count in counts]
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(folder, model_type)
        generator = warmed_up(folder, task="embed", **options)
    with stats.counting() as added:
        embeddings = [generator.embed(texts) for texts in batches]
    assert added["graphs"] == added["compilations"] == added["cpu_fallbacks"] == 0, added
    assert added["replays"] > 0 or generator.device.compiles
    for texts, actual in zip(batches, embeddings, strict=True):
        assert_close(actual, plain_embeddings(model, texts))


def case_encoder():
    check_embeddings("xlm-roberta", (1, 3, 40), prefill_chunk=1024)


def case_decoder():
    check_embeddings("llama", (1, 9), prefill_chunk=64)


def case_hybrid():
    check_embeddings("granitemoehybrid", (5,), prefill_chunk=32)


def case_bfloat16():
    texts = texts_of([4, 30, 11])
    with tempfile.TemporaryDirectory() as folder:
        expected = plain_embeddings(save_model(folder, "bert"), texts)
        actual = Generator.from_pretrained(folder, device="hpu", dtype="bfloat16").embed(texts)
    assert torch.cosine_similarity(torch.tensor(actual), expected).min() > 0.99


def case_scores():
    query, *documents = texts_of([4, 7, 57, 0, 21])
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(folder, "bert", labels=1)
        generator = Generator.from_pretrained(folder, use_flash_attention=False, **CARD)
    assert_close(generator.rerank(query, documents), plain_scores(model, query, documents))
