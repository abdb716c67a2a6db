"""Where requests go and what a cluster can place, without Ray or a model."""

import random

import pytest

from optimum_gen.errors import InputError
from optimum_gen.fair_queue import Ticket
from optimum_gen.replicas.placement import Share, share_of
from optimum_gen.replicas.prefixes import PrefixIndex, blocks_of
from optimum_gen.replicas.routing import Item, Router
from optimum_gen.replicas.settings import ReplicaOptions


def router(replicas, rows, is_live):
    made = Router(replicas, is_live)
    for index in range(replicas):
        made.open(index, rows, room=1000)
    return made


def send(to, *blocks):
    to.add(item := Item(0, list(blocks)))
    [(index, sent)] = to.assign()
    assert sent is item
    return index, item


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_whatever_dies_each_request_ends_once_and_only_poison_fails(seed, is_live):
    rng = random.Random(seed)
    count, rows = rng.randint(1, 5), rng.randint(1, 6)
    routes, waiting = router(count, rows, is_live), [Item(key, [rng.randrange(4), key % 7]) for key in range(80)]
    if has_rivals := seed % 2:
        for item in waiting:
            item.ticket = Ticket(rng.choice("ab"), rng.randrange(2), item.key // 10)
    poison, cancelled = set(rng.sample(waiting, rng.randrange(4))), set()
    unfinished, running, down, blamed = set(), [[] for _ in range(count)], set(), []
    for _ in range(20_000):
        if waiting and rng.random() < 0.6:
            routes.add(item := waiting.pop())
            unfinished.add(item)
        if unfinished and rng.random() < 0.02:
            item = min(unfinished, key=lambda each: (each.key * 31 + seed) % 80)
            if (index := routes.remove(item)) is not None:
                running[index].remove(item)
            unfinished.remove(item)
            cancelled.add(item)
        for index, item in routes.assign():
            assert index not in down and not any(item in each for each in running)
            running[index].append(item)
        for own in running:
            assert len(own) <= rows * (1 if is_live and not has_rivals else 2)
            assert len(own) == 1 or all(item.deaths < 2 for item in own)
        assert routes.unsent == len(unfinished) - sum(map(len, running))
        index = rng.randrange(count)
        if index in down:
            down.remove(index)
            routes.open(index, rows, room=1000)
        elif running[index] and (item := rng.choice(running[index])) in poison:
            down.add(index)
            running[index] = []
            if culprit := routes.close(index):
                blamed.append(culprit)
                unfinished.remove(culprit)
        elif running[index]:
            assert routes.remove(item) == index
            running[index].remove(item)
            unfinished.remove(item)
        if not waiting and not unfinished:
            break
    assert not waiting and not unfinished
    assert set(blamed) == poison - cancelled and all(item.deaths in (2, 3) for item in blamed)


def test_a_request_that_kills_two_replicas_by_itself_gets_no_third():
    routes = router(3, 4, is_live=True)
    first, item = send(routes)
    assert routes.close(first) is None
    [(second, _)] = routes.assign()
    assert routes.close(second) is item and routes.assign() == []


def test_a_suspect_gets_a_replica_to_itself_even_if_none_comes_back():
    routes = router(3, 4, is_live=True)
    _, other = send(routes)
    for lane in (1, 2):
        routes.lanes[lane].is_paused = True
    routes.lanes[1].sent.update(dict.fromkeys(suspects := [Item(1, [], deaths=1), Item(2, [], deaths=1)]))
    routes.close(1)
    routes.close(2)
    routes.add(newer := Item(3, []))
    assert routes.assign() == []
    for done, following in zip([other, *suspects], [*suspects, newer], strict=True):
        routes.remove(done)
        assert routes.assign() == [(0, following)]


def test_a_server_follows_the_prefix_until_its_replica_is_overloaded():
    routes = router(3, 16, is_live=True)
    homes = [send(routes, user, 10 + user) for user in range(3)]
    assert [index for index, _ in homes] == [0, 1, 2]
    assert [send(routes, user, 10 + user, 99)[0] for user in (2, 2, 1, 0)] == [2, 2, 1, 0]
    assert [send(routes, 2, 12, 99)[0] for _ in range(5)] == [2, 2, 2, 2, 0]


@pytest.mark.parametrize("seed", range(5))
def test_a_job_keeps_groups_together_and_no_replica_idle(seed):
    rng, routes, running, places = random.Random(seed), router(4, 4, is_live=False), [], set()
    waiting = [Item(key, [-1, key // 8]) for key in range(800)][::-1]  # one header, and groups of 8 behind it
    held = 0
    while waiting or held:
        while waiting and held < 64:
            routes.add(waiting.pop())
            held += 1
        for index, item in routes.assign():
            running.append(item)
            places.add((item.key // 8, index))
        assert not routes.unsent or all(len(lane.sent) >= 4 for lane in routes.lanes)
        routes.remove(running.pop(rng.randrange(min(16, len(running)))))
        held -= 1
    assert len(places) < 160  # 100 at best, and about 360 by chance


def test_a_prefix_is_its_tokens_and_its_scope_and_is_evicted_from_its_end():
    text = list(range(70))
    blocks = blocks_of(text, "a", 16)
    assert len(blocks) == 4 and blocks_of([*text[:40], 0] * 2, "a", 16)[:3].count(blocks[2]) == 0
    assert blocks_of(text[:40], "a", 16) == blocks[:2] and not set(blocks_of(text, "b", 16)) & set(blocks)
    index = PrefixIndex(3)
    index.note(0, blocks, room=2)
    index.note(1, blocks[:3], room=9)
    assert (index.longest(blocks, 0b111), index.longest(blocks, 0b101), index.longest([7], 0b110)) == (2, 1, 6)
    index.forget(1)
    assert index.longest(blocks, 0b111) == 1


HOST = {"CPU": 160.0, "HPU": 8.0}


@pytest.mark.parametrize(
    ("flags", "device", "nodes", "share"),
    [
        ({"replicas": 4, "ranks_per_replica": 2}, "hpu", [HOST], ({"HPU": 2}, 40, 4)),
        ({"replicas": 16}, "hpu", [{"CPU": 2.0}, HOST, HOST], ({"HPU": 1}, 20, 8)),
        ({"replicas": 2, "cores_per_replica": 4}, "cuda", [{"CPU": 9, "GPU": 4}], ({"GPU": 1, "CPU": 4}, 4, 2)),
        ({"replicas": 3}, "cpu", [{"CPU": 8}, {"CPU": 5}], ({"CPU": 4}, 4, 2)),
        ({"replicas": 2, "ranks_per_replica": 2}, "cpu", [{"CPU": 2}], ({"CPU": 1}, 1, 2)),
    ],
)
def test_shares(flags, device, nodes, share):
    assert share_of(ReplicaOptions(**flags), device, nodes, nodes) == Share(device, *share)


@pytest.mark.parametrize(
    ("flags", "device", "free", "words"),
    [
        ({"replicas": 17}, "hpu", [HOST] * 2, "17 x 1 HPU.*room for 16: it has 16 HPU on 2 nodes"),
        ({"replicas": 5, "ranks_per_replica": 3}, "hpu", [HOST] * 2, "5 x 3 HPU.*room for 4"),
        ({"replicas": 1, "ranks_per_replica": 16}, "hpu", [HOST] * 2, "room for 0.*at most 8 on one"),
        ({"replicas": 4}, "hpu", [{"HPU": 3}, {}], "room for 3.*of which 3 free"),
        ({"replicas": 1}, "cuda", [HOST] * 2, "it has no GPU"),
        ({"replicas": 321}, "cpu", [HOST] * 2, "321 x 1 CPU.*room for 320"),
    ],
)
def test_a_refusal_says_what_was_asked_and_what_exists(flags, device, free, words):
    with pytest.raises(InputError, match=words):
        share_of(ReplicaOptions(**flags), device, [HOST] * 2, free)
