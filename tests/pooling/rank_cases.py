"""Pooling on two CPU ranks."""

import os
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist

from optimum_gen import Generator, InputError
from support.pooling import assert_close, plain_embeddings, save_model, texts_of

RANKS = {"device": "cpu", "parallel_strategy": "tp"}
# Each rank saves its own copies, before the group exists: in a group, transformers saves on rank 0 alone.
FOLDER = tempfile.TemporaryDirectory()
MODELS = {name: save_model(Path(FOLDER.name, name), name) for name in ("qwen3", "bert")}

dist.init_process_group("gloo", init_method=os.environ["INIT_METHOD"], rank=int(os.environ["RANK"]), world_size=2)


def case_a_decoder_is_split():
    texts = texts_of([20, 3, 27, 9])
    generator = Generator.from_pretrained(Path(FOLDER.name, "qwen3"), task="embed", **RANKS)
    assert generator.group.size == 2
    assert_close(generator.embed(texts), plain_embeddings(MODELS["qwen3"], texts))


def case_an_encoder_is_refused():
    with pytest.raises(InputError, match="encoder cannot be split"):
        Generator.from_pretrained(Path(FOLDER.name, "bert"), **RANKS)
