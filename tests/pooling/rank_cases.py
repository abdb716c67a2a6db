"""Pooling on two CPU ranks."""

import os
import tempfile

import pytest
import torch.distributed as dist

from optimum_gen import Generator, InputError
from support.pooling import assert_close, plain_embeddings, save_model, texts_of

RANKS = {"device": "cpu", "parallel_strategy": "tp"}

dist.init_process_group("gloo", init_method=os.environ["INIT_METHOD"], rank=int(os.environ["RANK"]), world_size=2)


def case_a_decoder_is_split():
    texts = texts_of([20, 3, 27, 9])
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(folder, "qwen3")
        generator = Generator.from_pretrained(folder, task="embed", **RANKS)
    assert generator.group.size == 2
    assert_close(generator.embed(texts), plain_embeddings(model, texts))


def case_an_encoder_is_refused():
    with tempfile.TemporaryDirectory() as folder, pytest.raises(InputError, match="encoder cannot be split"):
        save_model(folder, "bert")
        Generator.from_pretrained(folder, **RANKS)
