"""The order of the queue that every engine uses, and what it costs."""

import itertools
import random
import sys

import pytest

from optimum_gen.fair_queue import PATIENCE, FairQueue, Ticket
from optimum_gen.ranking import Ranking


def queue_of(*tickets):
    queue = FairQueue()
    for item, ticket in enumerate(tickets):
        queue.add(item, ticket)
    return queue


def serve_one(queue):
    queue.start(item := queue.first())
    queue.discard(item)
    return item


def served(queue):
    return [serve_one(queue) for _ in range(len(queue.waiting))]


def test_keys_take_turns_and_then_their_calls():
    tickets = [Ticket("a", 0, 1)] * 3 + [Ticket("a", 0, 2)] * 2 + [Ticket("b", 7, 3)] * 2
    queue = queue_of(*tickets)
    assert list(queue.upcoming()) == served(queue) == [0, 5, 3, 6, 1, 4, 2]


def test_items_that_come_together_go_strictly_by_priority():
    priorities = random.Random(0).choices(range(-5, 5), k=10 * PATIENCE)
    queue = queue_of(*(Ticket(priority=priority) for priority in priorities))
    assert served(queue) == sorted(range(len(priorities)), key=priorities.__getitem__)


def test_later_arrivals_overtake_a_priority_only_so_often():
    queue = queue_of(Ticket(), Ticket(priority=1), Ticket(priority=1))
    serve_one(queue)
    order = []
    for urgent in range(100, 100 + 3 * PATIENCE):
        queue.add(urgent, Ticket(priority=-1))
        order.append(serve_one(queue))
    assert order.index(1) == PATIENCE and 2 * PATIENCE < order.index(2) <= 2 * PATIENCE + 2


def test_a_call_whose_item_has_just_ended_goes_behind_one_that_came_meanwhile():
    queue = queue_of(Ticket(call=1), Ticket(call=1))
    queue.start(0)
    queue.add("chat", Ticket(call=2))
    queue.discard(0)
    assert queue.first() == "chat"


@pytest.mark.parametrize("seed", range(5))
def test_a_keys_priorities_never_change_which_key_is_served(seed):
    def keys_served(priorities):
        chance, queue, running, keys = random.Random(seed), FairQueue(), [], []
        for number in range(600):
            key = chance.choice("aab")
            queue.add((key, number), Ticket(key, next(priorities), number // 5))
            if running and chance.random() < 0.6:
                queue.discard(running.pop(chance.randrange(len(running))))
            while queue.waiting and len(running) < 3:
                running.append(queue.first())
                queue.start(running[-1])
                keys.append(running[-1][0])
        return keys

    assert keys_served(itertools.repeat(0)) == keys_served(itertools.count(0, -1))


def test_an_emptied_queue_keeps_nothing():
    chance = random.Random(0)
    queue = queue_of(*(Ticket(chance.choice("abc"), chance.randrange(3), chance.randrange(9)) for _ in range(300)))
    for item in chance.sample(range(300), 300):
        if queue.waiting:
            assert sorted(queue.upcoming()) == sorted(queue.waiting) and next(queue.upcoming()) == queue.first()
            queue.start(queue.first())
            if chance.random() < 0.5:
                queue.requeue(queue.least_entitled())
        queue.discard(item)
    assert not any([queue.waiting, queue._entries, queue._running, queue._calls, queue._tenants, queue._order._heap])


@pytest.mark.parametrize("field", Ticket._fields)
def test_the_work_for_each_item_does_not_grow_with_the_queue(field):
    def lines_run(count):
        lines = itertools.count()

        def trace(*_):
            next(lines)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            queue = queue_of(*(Ticket(**{field: -number}) for number in range(count)))
            while queue.waiting:
                queue.start(item := next(queue.upcoming()))
                queue.displacement()
                queue.discard(item)
        finally:
            sys.settrace(before)
        return next(lines)

    assert lines_run(800) < 9 * lines_run(100)


def test_a_ranking_agrees_with_sorting_and_its_heap_stays_small():
    chance, ranking, ranks = random.Random(0), Ranking(), {}
    for step in range(1000):
        member = chance.randrange(20)
        if chance.random() < 0.7:
            ranks[member] = chance.randrange(50), step
            ranking.put(member, ranks[member])
        else:
            ranks.pop(member, None)
            ranking.discard(member)
        assert list(ranking) == sorted(ranks, key=ranks.get) and len(ranking._heap) <= 2 * len(ranks)
        assert not ranks or ranking.first() == min(ranks, key=ranks.get)
