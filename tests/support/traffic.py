"""Every kind of request at once, behind a shared prefix, for a model with six tokens."""

import dataclasses
import functools
import random

from optimum_gen import SamplingParams
from optimum_gen.fair_queue import Ticket
from support.checker import random_prompts


def mixed_traffic(generator):
    chance, [shared] = random.Random(0), random_prompts([13], vocab_size=6)
    kinds = [{}, {"do_sample": True, "top_p": 0.9, "logprobs": True}, {"repetition_penalty": 1.4}, {"num_beams": 2}]
    kinds += [{"no_repeat_ngram_size": 3}, {"do_sample": True, "num_return_sequences": 3}]
    prompts = [shared[: chance.randint(0, 13)] + tail for tail in random_prompts(range(1, 13), vocab_size=6)]
    each = [SamplingParams(max_new_tokens=20, seed=row, ignore_eos=True, **kinds[row % 6]) for row in range(12)]
    completions = generator.generate(prompts, each)
    scores = generator.score([(prompt, [3] * count) for prompt in prompts for count in (1, 19)])
    numbers = [logprob for each in completions for logprob in each.logprobs or []] + [each.logprob for each in scores]
    return [each.token_ids for each in completions], numbers


def interrupted(session, requests, intruder):
    """The tokens of each request, while copies of `intruder` keep arriving: urgent, in new calls, or of another key."""
    last = {}

    def keep(index, output):
        if output.is_last:
            last[index] = output

    for index, request in enumerate(requests):
        session.submit(request, functools.partial(keep, index))
    for step in range(10_000):
        if step % 4 == 3 and step < 60:
            ticket = [Ticket(priority=-1), Ticket(call=step), Ticket("other")][step % 3]
            session.submit(dataclasses.replace(intruder, ticket=ticket), lambda output: None)
        session.step()
        if step >= 60 and not (session.stats().running or session.stats().waiting):
            break
    return [last[index].unwrap()[0].token_ids for index in range(len(requests))]
