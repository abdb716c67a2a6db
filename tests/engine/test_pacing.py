"""The pace of drafting, in a simulation whose clock is the pacer's own reckoning."""

import random

import pytest

from optimum_gen import SamplingParams
from optimum_gen.engine.speculative.pacing import Cost, Offer, Pacer, query_len_for
from support.states import bare_sequence

WIDTHS = [2, 4, 6]
SMALL_PAIR, LARGE_PAIR = Cost(0.1, 0.37, 0.94), Cost(0.02, 0.02, 0.2)


def speed_up(pacer, chance, rng, rows=1, prompt=128, new=128):
    """Of one batch, each of whose drafted tokens is kept with this chance."""
    params = SamplingParams(max_new_tokens=new, ignore_eos=True)
    unread = {bare_sequence([0] * prompt, params): prompt for _ in range(rows)}
    pacer.earn(rows * prompt)
    time = pacer._step(rows * prompt)
    plain = time + new * pacer._step(rows)
    while unread:
        offers = [Offer(text, min(5, new - text.num_sampled - 1), lag) for text, lag in unread.items()]
        planned = pacer.plan([offer for offer in offers if offer.room], WIDTHS, len(unread), rows)
        counts = {offer.sequence: min(offer.room, planned.tokens) for offer in planned.offers}
        before = pacer._balance
        width = query_len_for(max(counts.values(), default=0), WIDTHS)
        pacer.pay(sum(offer.to_prefill for offer in planned.offers), list(counts.values()), width)
        time += pacer._step(rows) + before - pacer._balance
        pacer.earn(rows)
        for text in list(unread):
            text.num_sampled, unread[text] = text.num_sampled + 1, 0 if text in counts else unread[text] + 1
            for _ in range(counts.get(text, 0)):
                pacer.judge(text, is_kept := rng.random() < chance)
                if not is_kept:
                    break
                text.num_sampled += 1
            if text.num_sampled == new:
                del unread[text]
                pacer.forget(text)
    return plain / time


@pytest.mark.parametrize("seed", range(12))
def test_drafts_that_are_seldom_kept_cost_at_most_a_tenth(seed):
    rng = random.Random(seed)
    pacer = Pacer(rng.choice([SMALL_PAIR, LARGE_PAIR]), rng.choice([6, 150]), 256)
    job = {"rows": rng.choice([1, 1, 4, 16]), "prompt": rng.choice([8, 128, 4000]), "new": rng.choice([128, 400])}
    chance = rng.choice([0, 0.1, 0.25])
    assert min(speed_up(pacer, chance, rng, **job) for _ in range(3)) > 0.9


@pytest.mark.parametrize(("cost", "overhead", "rows"), [(SMALL_PAIR, 6, 1), (LARGE_PAIR, 150, 8)], ids=["cpu", "card"])
def test_drafting_pays_and_comes_back(cost, overhead, rows):
    pacer, rng = Pacer(cost, overhead, 256), random.Random(0)
    first, *_, last = [speed_up(pacer, chance, rng, rows) for chance in (0.9, 0, 0, 0, 0.9, 0.9, 0.9)]
    assert min(first, last) > 1.4


def test_a_mixture_needs_better_drafts_since_a_wider_step_reads_more_experts():
    offers = [Offer(bare_sequence([0], SamplingParams(max_new_tokens=99)), room=5)]
    costs = LARGE_PAIR, LARGE_PAIR._replace(routed=0.6, chosen=1 / 32)
    dense, mixture = (Pacer(cost, 150, 256).plan(offers, WIDTHS, 1, 1).tokens for cost in costs)
    assert mixture < dense == 5


def test_a_long_prompt_is_not_read_for_a_short_answer():
    assert speed_up(Pacer(SMALL_PAIR, 6, 256), 1.0, random.Random(0), prompt=2000, new=16) == pytest.approx(1)
