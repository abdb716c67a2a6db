"""A real checkpoint, on the group that ranks.py made."""

import torch
from transformers import AutoModelForCausalLM

from optimum_gen import SamplingParams
from support.checker import plain_logits
from support.checkpoints import SMOLLM
from support.plain import Generator


def case_smollm_gives_the_tokens_of_one_process():
    generator = Generator.from_pretrained(SMOLLM, device="cpu")
    [completion] = generator.generate(["The capital of France is"], SamplingParams(max_new_tokens=8, ignore_eos=True))
    assert generator.group.size == torch.distributed.get_world_size()
    if generator.group.rank == 0:
        model = AutoModelForCausalLM.from_pretrained(SMOLLM).float()
        greedy = plain_logits(model, completion.prompt_token_ids, completion.token_ids).argmax(-1)
        assert completion.token_ids == greedy.tolist()
