"""SmolLM2-360M in bfloat16 with SmolLM2-135M in int4 as its draft model, over the same without: batch 1, tuned.

The two take turns, prompt by prompt, and every run counts, end to end: so do the draft model's reading of the prompts
and the tokens that it wastes before it backs off. The task whose drafts are rejected comes last, when the draft model
is trusted most. It continues random tokens and may repeat none, so the two models have little to agree on.
"""

from functools import partial

from optimum_gen import Generator, SamplingParams

from ._timing import TUNED, random_prompts, seconds
from .speculation import TASKS

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
NEW_TOKENS = 128


def measure(model: str) -> dict[str, float]:
    """`model` is the draft model."""
    plain = Generator.from_pretrained(TARGET, **TUNED)
    drafting = Generator.from_pretrained(TARGET, assistant_model=model, assistant_quantize="int4", **TUNED)
    chats = {
        task: [plain.reader.encode_chat([{"role": "user", "content": text}]) for text in texts]
        for task, texts in TASKS.items()
    }
    greedy = SamplingParams(max_new_tokens=NEW_TOKENS)
    tasks = {task: (prompts, greedy) for task, prompts in chats.items()}
    tasks["free writing, sampled"] = chats["free writing"], greedy.updated(do_sample=True, temperature=0.7, seed=0)
    tasks["random tokens"] = random_prompts(2, 128), greedy.updated(no_repeat_ngram_size=1, ignore_eos=True)
    for generator in (plain, drafting):  # the longest text fixes the cache, and so the tapes
        generator.warm_up([[0] * max(len(prompt) for prompts, _ in tasks.values() for prompt in prompts)], greedy)
        generator.generate(chats["free writing"][:1], greedy.updated(max_new_tokens=16))
    figures = {}
    for task, (prompts, params) in tasks.items():
        before, times, texts = drafting.session.stats(), [0.0, 0.0], list[list[int]]()
        for prompt in prompts:
            for index, generator in enumerate((plain, drafting)):
                times[index] += seconds(partial(_generate, generator, prompt, params, texts))
        if texts[::2] != texts[1::2]:
            raise RuntimeError("drafting changed the output")
        after, tokens = drafting.session.stats(), sum(map(len, texts[::2]))
        accepted, drafted = after.accepted - before.accepted, after.drafted - before.drafted
        figures[f"{task}: speed-up"] = times[0] / times[1]
        figures[f"{task}: share of draft tokens accepted"] = accepted / max(drafted, 1)
        figures[f"{task}: draft tokens for each new token"] = drafted / tokens
        figures[f"{task}: tokens/s without drafts"] = tokens / times[0]
    return figures


def _generate(generator: Generator, prompt: list[int], params: SamplingParams, texts: list[list[int]]) -> None:
    texts.append(generator.generate([prompt], params)[0].token_ids)
