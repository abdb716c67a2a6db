"""The repository code of a tiny model that transformers does not know."""

import torch
from torch import nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class RunningSumConfig(PretrainedConfig):
    model_type = "running_sum"


class RunningSum(PreTrainedModel, GenerationMixin):
    config_class = RunningSumConfig

    def __init__(self, config):
        super().__init__(config)
        self.embedding, self.head = nn.Embedding(config.vocab_size, 16), nn.Linear(16, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, **_):
        return CausalLMOutputWithPast(logits=self.head(torch.sin(self.embedding(input_ids).cumsum(1))))

    def prepare_inputs_for_generation(self, input_ids, past_key_values=None, **_):
        return {"input_ids": input_ids[:, past_key_values.seen_tokens :]}  # as caches once allowed
