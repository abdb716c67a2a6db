"""A real checkpoint under HPU graphs. Runs on the stand-in, in a child process."""

from optimum_gen import SamplingParams
from support.plain import Generator

NEW_TOKENS = 12


def case_smollm_gives_transformers_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    generator = Generator.from_pretrained(name, device="hpu", use_hpu_graphs=True, use_flash_attention=True)
    [completion] = generator.generate(["The capital of France is"], SamplingParams(max_new_tokens=NEW_TOKENS))

    from transformers import AutoModelForCausalLM

    from support.checker import plain_logits

    logits = plain_logits(
        AutoModelForCausalLM.from_pretrained(name).float(), completion.prompt_token_ids, completion.token_ids
    )
    assert generator.device.describe()["mode"] == "lazy, HPU graphs"
    assert completion.text.startswith(" Paris")
    assert completion.token_ids == logits.argmax(-1).tolist()
