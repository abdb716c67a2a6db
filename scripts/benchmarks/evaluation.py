"""Speed on a 5-shot, four-choice task with answers of several tokens, beside lm-eval's own `hf` model.

Both run eagerly in float32 on the CPU at the same batch size, and answer the same log-likelihood requests after a
warm-up on one other question. Each question has five examples of its own. The time includes tokenizing, not loading.
"""

import random
import time
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from optimum_gen.evaluation import OptimumGenLM

QUESTIONS = 16
SHOTS = 5
BATCH_SIZE = 8
GOODS = ("apples", "bricks", "candles", "lanterns", "blankets", "tickets")


def question(rng: random.Random) -> tuple[str, list[str]]:
    """Its text, and four answers of which the first is right."""
    goods, stock, sold = rng.choice(GOODS), rng.randint(50, 99), rng.randint(10, 40)
    text = f"Question: A shop had {stock} {goods} on Monday and sold {sold} of them. How many were left?\nAnswer:"
    return text, [f" There were {stock - sold + slip} {goods} left." for slip in (0, 1, -2, 10)]


def requests(count: int, seed: int) -> list[Instance]:
    rng, made = random.Random(seed), []
    for _ in range(count):
        *examples, (text, answers) = (question(rng) for _ in range(SHOTS + 1))
        context = "".join(f"{asked}{choices[0]}\n\n" for asked, choices in examples) + text
        made += [Instance("loglikelihood", {}, (context, answer), index) for index, answer in enumerate(answers)]
    return made


def timed(lm: Any) -> tuple[float, list[float]]:
    lm.loglikelihood(requests(1, seed=1), disable_tqdm=True)
    started = time.perf_counter()
    answers = lm.loglikelihood(requests(QUESTIONS, seed=0), disable_tqdm=True)
    return time.perf_counter() - started, [logprob for logprob, _ in answers]


def measure(model: str) -> dict[str, float]:
    settings: dict[str, Any] = {"device": "cpu", "dtype": "float32", "batch_size": BATCH_SIZE}
    ours, our_scores = timed(OptimumGenLM(model, use_hpu_graphs=False, **settings))
    theirs, their_scores = timed(HFLM(model, **settings))
    return {
        "questions per second": QUESTIONS / ours,
        "hf questions per second": QUESTIONS / theirs,
        "speed over hf": theirs / ours,
        "largest log-likelihood difference": max(abs(a - b) for a, b in zip(our_scores, their_scores, strict=True)),
    }
