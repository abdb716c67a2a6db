"""A checkpoint's generation settings, and a chat without a budget, under graphs. Runs on the stand-in."""

import copy

import torch

from optimum_gen import Generator, SamplingParams
from optimum_gen.diagnostics.tiny import tiny_model

PROMPT = [5, 6, 7]


def case_a_chat_with_a_checkpoints_settings_needs_no_graph_after_warm_up():
    model = copy.deepcopy(tiny_model("llama", num_hidden_layers=1, max_position_embeddings=40))
    settings = {"begin_suppress_tokens": list(range(30)), "sequence_bias": [[[9], 1.0]], "min_length": 40}
    vars(model.generation_config).update(settings, forced_eos_token_id=2, eos_token_id=2, _from_model_config=False)
    expected = model.generate(torch.tensor([PROMPT]), max_length=40)[0, len(PROMPT) :].tolist()
    params = SamplingParams(is_chat=True)
    for options in ({}, {"page_size": 16}):
        generator = Generator(model, device="hpu", use_hpu_graphs=True, **options)
        generator.warm_up([PROMPT], params)
        built = generator.graphs_built
        assert generator.generate([PROMPT], params)[0].token_ids == expected
        assert generator.graphs_built == built > 0
