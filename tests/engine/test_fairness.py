"""Whose turn it is in the scheduler: between keys, priorities and calls, against a pretend device."""

import dataclasses
import itertools
import math
import random

import pytest

from optimum_gen import fair_queue
from optimum_gen.engine.batch import TokenResult
from optimum_gen.engine.scheduler import Scheduler
from optimum_gen.engine.shapes import CardPageShapes, CpuPageShapes, SlotShapes
from optimum_gen.engine.speculative.drafter import Drafter
from optimum_gen.engine.warm_up import Workload
from optimum_gen.fair_queue import MAX_DISPLACEMENTS, Ticket
from support.pretend import MAX_LENGTH, alone, answer, finish, new_scheduler, random_request, sequence, state

LONGEST_WAIT = 4000  # steps


def ticketed(request, tenant="", priority=0, call=0):
    return state(dataclasses.replace(request.request, ticket=Ticket(tenant, priority, call)))


def long_requests(count, **ticket):
    return [ticketed(sequence([1, 2, 1 + index % 3], 30, ignore_eos=True), **ticket) for index in range(count)]


def take_steps(scheduler, device, count, *arrivals):
    for request in arrivals:
        scheduler.submit(request)
    for _ in range(count):
        batch = scheduler.plan()
        scheduler.commit(batch, device.run(batch))


def run_flooded(seed):
    """One key never stops sending urgent requests, and another large calls. Some others must get through."""
    chance, calls = random.Random(seed), itertools.count()
    size = chance.choice([2, 4, 7])
    fields = {"page_size": size, "most_pages": chance.choice([100, 130, 300]) // size, "beams": 2}
    fields |= [{}, {"window": 5}, {"draft_tokens": 3}, {"layer_window": 5}, {"is_recurrent": True}][seed % 5]
    kind, rows = [CardPageShapes, CpuPageShapes][seed % 2], chance.choice([2, 4, 6])
    scheduler, device = new_scheduler(kind, rows, chance.choice([1, 8]), **fields)
    warmed = set(scheduler.shapes.programs(Workload.anything(MAX_LENGTH, rows // 2, 10, scoring=True)).steps)
    kept, watched = [], []

    def call(tenant, priority, count):
        number = next(calls)
        requests = [ticketed(random_request(chance), tenant, priority, number) for _ in range(count)]
        take_steps(scheduler, device, 0, *requests)
        kept.extend(requests)
        return requests

    for step in range(LONGEST_WAIT):
        waiting = [request.ticket for request in scheduler.waiting]
        if sum(ticket.tenant == "urgent" and ticket.priority < 0 for ticket in waiting) < 3:
            call("urgent", -1 - step * (seed % 3), 1)  # at one priority, or ever more urgent
        if sum(ticket.tenant == "bulk" for ticket in waiting) < 3:
            call("bulk", 0, 8)
        if step % 10 == 9 and step < 60:
            tenant = "urgent" if step == 9 else chance.choice(["urgent", "bulk", "quiet"])
            watched += call(tenant, chance.choice([0, 5]), 1)
        if chance.random() < 0.02 and not (request := chance.choice(kept[-12:])).finished:
            request.finished = True
            scheduler.release(request)
            kept.remove(request)
        batch = scheduler.plan()
        assert kind is CpuPageShapes or batch.shape in warmed
        scheduler.commit(batch, device.run(batch))
        if step >= 60 and all(request.finished for request in watched):
            break
    assert all(request.finished for request in watched), "a request starved"
    finish(scheduler, device)
    assert scheduler.pages.available == scheduler.pages.count
    assert not (scheduler.shapes.is_recurrent and scheduler.pages.states.held)
    assert [answer(request) for request in kept] == [alone(request) for request in kept]


@pytest.mark.parametrize("seed", range(20))
def test_under_endless_urgent_traffic_nothing_starves_no_page_is_lost_and_no_text_changes(seed):
    run_flooded(seed)


def test_that_check_fails_if_priorities_are_absolute(monkeypatch):
    monkeypatch.setattr(fair_queue, "PATIENCE", math.inf)
    with pytest.raises(AssertionError, match="starved"):
        run_flooded(1)


def test_that_check_fails_if_a_displaced_request_keeps_a_page(monkeypatch):
    preempt = Scheduler._preempt

    def leaking(scheduler, request, displaced_by=None):
        if displaced_by and request.table.pages:
            scheduler.pages.hold(request.table.pages[-1])
        preempt(scheduler, request, displaced_by)

    monkeypatch.setattr(Scheduler, "_preempt", leaking)
    with pytest.raises(AssertionError) as failure:
        run_flooded(1)
    assert "scheduler.pages" in str(failure.traceback[-1].statement)


@pytest.mark.parametrize(
    ("ticket", "preempts"),
    [
        ({"call": 1}, True),
        ({"tenant": "other", "priority": 9}, True),
        ({"priority": -1}, True),
        ({"call": 1, "priority": 1}, False),
        ({}, False),
    ],
)
def test_a_newcomer_preempts_a_full_batch_only_with_a_better_claim(ticket, preempts):
    scheduler, device = new_scheduler()
    batch, newcomer = long_requests(8), ticketed(sequence([3], 1), **ticket)
    take_steps(scheduler, device, 10, *batch)
    take_steps(scheduler, device, 1, newcomer)
    assert (newcomer.finished, scheduler.preempted) == (preempts, preempts)
    finish(scheduler, device)
    assert [answer(request) for request in batch] == [alone(request) for request in batch]


def test_no_priority_takes_another_keys_rows_but_it_takes_its_own():
    scheduler, device = new_scheduler()
    ours, theirs = long_requests(2, tenant="ours"), long_requests(6, tenant="theirs", priority=9)
    take_steps(scheduler, device, 8, *theirs, *ours)
    urgent = long_requests(6, tenant="ours", priority=-9)
    take_steps(scheduler, device, 1, *urgent)
    assert set(scheduler.running) == {*theirs[:2], *urgent[:2]}


def test_a_request_is_displaced_only_a_few_times():
    scheduler, device = new_scheduler(max_rows=1)
    [patient] = long_requests(1)
    take_steps(scheduler, device, 1, patient)
    for call in range(MAX_DISPLACEMENTS + 3):
        take_steps(scheduler, device, 2, ticketed(sequence([3], 1), priority=-1, call=call))
    assert scheduler.preempted == MAX_DISPLACEMENTS and scheduler.running == [patient]


def test_a_full_pool_preempts_the_least_urgent_of_the_key_with_the_most():
    scheduler, device = new_scheduler(most_pages=20)
    tickets = [("many", 0), ("many", 1), ("many", 0), ("few", 9)]
    requests = [
        ticketed(sequence([token] * 3, 40, ignore_eos=True), *ticket) for token, ticket in enumerate(tickets, 1)
    ]
    for request in requests:
        take_steps(scheduler, device, 1, request)
    while not scheduler.preempted:
        take_steps(scheduler, device, 1)
    assert list(scheduler.waiting) == [requests[1]]


def test_a_chat_is_prefilled_ahead_of_a_large_call_of_shorter_prompts():
    scheduler, device = new_scheduler()
    chat = ticketed(sequence([2] * 8, 1), call=1)
    take_steps(scheduler, device, 2, *(ticketed(sequence([1], 1)) for _ in range(40)))
    take_steps(scheduler, device, 1, chat)
    assert chat.finished


def test_with_slots_requests_that_end_with_their_prefill_do_not_keep_others_from_decoding():
    scheduler = Scheduler(SlotShapes(max_rows=4, prefill_chunk=64, max_length=MAX_LENGTH), Drafter(), 1)
    chat = ticketed(sequence([2], 4, ignore_eos=True), call=1)
    for request in [chat, *(ticketed(sequence([1], 1)) for _ in range(100))]:
        scheduler.submit(request)
    while not chat.finished:
        batch = scheduler.plan()
        scheduler.commit(batch, {each: [TokenResult(1)] * count for each, count in batch.reads.items()})
    assert len(scheduler.waiting) > 70


def test_no_prefix_is_shared_between_keys():
    scheduler, device = new_scheduler()
    requests = [ticketed(sequence([1] * 12), tenant) for tenant in ("ours", "theirs", "", "ours")]
    finish(scheduler, device, *requests)
    assert [request.cached_tokens for request in requests] == [0, 0, 0, 11]
