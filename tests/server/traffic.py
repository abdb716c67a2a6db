"""Mixed requests, each with the text that the Python API gives for it alone."""

import random
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from server.running import CHAT, COMPLETIONS, GENERATE, read_events, streamed_text

from optimum_gen import SamplingParams

OPENAI_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
SETTINGS = [
    {},
    {"temperature": 0.7},
    {"temperature": 1.3, "top_p": 0.8},
    {"temperature": 1.0, "top_k": 5, "repetition_penalty": 1.3},
    {"temperature": 0.9, "top_k": 100},
]


def params(max_new_tokens, **fields):
    return SamplingParams(max_new_tokens=max_new_tokens, **OPENAI_DEFAULTS | fields)


class Case(NamedTuple):
    path: str
    body: dict
    expected: str

    def run(self, server):
        if self.body.get("stream"):
            return streamed_text(read_events(server.send(self.path, self.body)))
        answer = server.answer(self.path, self.body)
        if self.path == GENERATE:
            return answer["sentences"][0].removeprefix(self.body["sentences"][0])
        return answer["choices"][0]["message"]["content"] if self.path == CHAT else answer["choices"][0]["text"]


def mixed_cases(generator, count, longest_prompt, most_tokens):
    rng = random.Random(0)
    return [
        _case(generator, rng, index, rng.randint(1, longest_prompt), rng.randint(1, most_tokens))
        for index in range(count)
    ]


def _case(generator, rng, index, length, new):
    prompt = text = "".join(rng.choices("abcdefgh ", k=length))
    settings, ends = SETTINGS[index % len(SETTINGS)], rng.choice([[], list("aeiouAEIOU")])
    scores = index % 3 == 0
    shared = {"temperature": 0, **settings, "seed": index, "stop": ends, "max_tokens": new}
    if index % 4 == 0:
        keys = {"greedy": not settings, "top_p": 0, **settings, "random_seed": index, "end_strings": ends}
        path, body = GENERATE, {"sentences": [text], "tokens_to_generate": new, "compute_logprob": scores, **keys}
    elif index % 4 == 1:
        path, body = CHAT, {"messages": [{"role": "user", "content": text}], "logprobs": scores, **shared}
        prompt = generator.processor.encode_chat(body["messages"])
    else:
        path, body = COMPLETIONS, {"prompt": text, "stream": index % 4 == 2, **shared}
    alone = params(
        new, do_sample=bool(settings), seed=index, end_strings=ends, include_end_string=path == GENERATE, **settings
    )
    return Case(path, body, generator.generate([prompt], alone)[0].text)


def check_together(server, cases):
    """One client per case, all at once."""
    with ThreadPoolExecutor(len(cases)) as clients:
        assert list(clients.map(lambda case: case.run(server), cases)) == [case.expected for case in cases]
