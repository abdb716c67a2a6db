"""The scheduler and the pages, against a pretend device."""

import dataclasses
import itertools
import random
import subprocess
import sys
import tracemalloc

import pytest

from optimum_gen.cache.pages import GONE
from optimum_gen.cache.placement import Placement
from optimum_gen.engine.batch import TokenResult
from optimum_gen.engine.scheduler import Scheduler
from optimum_gen.engine.shapes import CardPageShapes, CpuPageShapes
from optimum_gen.engine.speculative.drafter import Drafter
from optimum_gen.engine.warm_up import Workload
from optimum_gen.errors import InputError
from support.pretend import MAX_LENGTH, alone, answer, finish, new_scheduler, random_request, sequence


@pytest.mark.parametrize("seed", [*range(32), *range(32, 56, 2)])
def test_random_traffic_leaks_no_page_writes_none_that_is_shared_and_starves_nobody(seed):
    chance = random.Random(seed)
    size = chance.choice([2, 4, 7, 16])
    pool_tokens = chance.choice([80, 100, 300])  # the smallest just holds the largest request
    fields = {"page_size": size, "most_pages": pool_tokens // size, "beams": 2}
    fields |= {"window": chance.choice([None, None, 5]), "draft_tokens": chance.choice([0, 0, 3])}
    if seed >= 32:
        fields |= {"window": None, "layer_window": chance.choice([2, 5, 9])}
    if is_recurrent := 24 <= seed < 32:
        fields |= {"window": None, "draft_tokens": 0, "is_recurrent": True, "most_pages": 100 // size}
    scheduler, device = new_scheduler([CardPageShapes, CpuPageShapes][seed % 2], 6, chance.choice([1, 8]), **fields)
    warmed = set(scheduler.shapes.programs(Workload.anything(MAX_LENGTH, 3, 10, scoring=True)).steps)
    kept, oldest, waited = [], None, 0
    while len(kept) < 150 or not scheduler.idle:
        if len(kept) < 150 and len(scheduler.waiting) < 3 and chance.random() < 0.6:
            kept.append(random_request(chance))
            scheduler.submit(kept[-1])
        if kept and chance.random() < 0.03 and not (request := chance.choice(kept[-8:])).finished:
            request.finished = True
            scheduler.release(request)
            kept.remove(request)
        if not scheduler.idle:
            batch = scheduler.plan()
            assert seed % 2 or batch.shape in warmed
            waited, oldest = waited + 1 if scheduler.running[0] is oldest else 0, scheduler.running[0]
            assert waited < 150, "the oldest request takes a bounded number of steps"
            # Over recurrent state, a scored context may be admitted again.
            assert is_recurrent or sorted(scheduler.running, key=kept.index) == scheduler.running
            scheduler.commit(batch, device.run(batch))
    assert scheduler.pages.available == scheduler.pages.count
    assert not (is_recurrent and scheduler.pages.states.held)
    assert [answer(request) for request in kept] == [alone(request) for request in kept]
    assert any(request.cached_tokens for request in kept)


def test_a_full_pool_preempts_the_newest():
    scheduler, device = new_scheduler(most_pages=14, read_interval=8)
    requests = [sequence([token] * 3, 40, ignore_eos=True) for token in (1, 2, 3)]
    finish(scheduler, device, *requests)
    assert scheduler.preempted >= 2
    assert [answer(request) for request in requests] == [alone(request) for request in requests]


@pytest.mark.parametrize("common", [1, 7, 8, 9])
def test_a_prefix_is_reused_to_the_token_and_only_under_the_same_salt(common):
    scheduler, device = new_scheduler()
    finish(scheduler, device, sequence([1] * 12))
    later = [sequence([1] * common + [2, 2], cache_salt=salt) for salt in (None, "other")]
    finish(scheduler, device, *later)
    assert [request.cached_tokens for request in later] == [common, 0]


def test_requests_that_arrive_together_read_their_prefix_once():
    batches = finish(*new_scheduler(), *(sequence([1] * 30 + [last], 1) for last in (2, 3, 4, 4)))
    assert sum(len(work.tokens) for batch in batches for work in batch.rows.values()) == 30 + 4


def test_a_short_prompt_does_not_wait_for_a_long_one_with_the_same_header():
    scheduler, device = new_scheduler(max_length=400)
    long, *short = sequence([1] * 20 + [2] * 300, 1), *(sequence([1] * 20 + [last], 1) for last in (3, 4))
    batches = finish(scheduler, device, long, *short)
    assert [each for batch in batches for each in batch.picks.values()] == [*short, long]
    assert short[1].cached_tokens == 20


def test_listing_a_servers_shapes_takes_no_memory_for_each_row():
    def peak(rows):
        tracemalloc.start()
        CardPageShapes(max_rows=rows, prefill_chunk=2048, max_length=1000, page_size=128).programs(
            Workload.anything(1000, rows, 10)
        )
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(256) < 2 * peak(1)


def test_chunks_alternate_with_decode_steps_and_are_brief_beside_a_stream():
    scheduler, device = new_scheduler(max_length=400, prefill_chunk=128)
    batches = finish(scheduler, device, sequence([1], 20, True, ignore_eos=True), sequence([2] * 100, 1))
    assert [(batch.shape.kind, batch.shape.query_len) for batch in batches[1:9]] == [("decode", 1), ("prefill", 32)] * 4


@pytest.mark.parametrize("read_interval", [1, 8])
def test_a_stream_is_read_one_step_late_but_for_its_first_token(read_interval):
    stream = sequence([1], 12, True, ignore_eos=True)
    batches = finish(*new_scheduler(read_interval=read_interval), stream)
    counts = [batch.reads.get(stream, 0) for batch in batches]
    assert counts == ([1] * 12 if read_interval == 1 else [1, 0, *[1] * 9, 2])
    assert sum(batch.reads_download for batch in batches) == (0 if read_interval == 1 else 9)
    assert answer(stream) == alone(stream)


def test_pages_behind_a_window_are_given_back():
    scheduler, device = new_scheduler(window=5)
    scheduler.submit(sequence([1], 40, ignore_eos=True))
    while not scheduler.idle:
        batch = scheduler.plan()
        assert scheduler.pages.count - scheduler.pages.available <= 2
        scheduler.commit(batch, device.run(batch))


def test_windowed_layers_keep_only_their_window_and_a_prefix_that_lost_it_gets_it_back():
    scheduler, device = new_scheduler(layer_window=5, most_pages=48)
    scheduler.submit(sequence([1] * 20, 25, ignore_eos=True))
    while not scheduler.idle:
        batch = scheduler.plan()
        assert scheduler.window_pages_held <= (2 if batch.shape.decodes else 3)
        scheduler.commit(batch, device.run(batch))

    def cached(prompt):
        finish(scheduler, device, request := sequence(prompt, 1))
        return request.cached_tokens

    assert cached([1] * 18 + [2]) == 18
    assert [cached([token] * 44) for token in (2, 3)] == [0, 0]  # the main pool still has the first prompt
    assert [cached([1] * 18 + [last]) for last in (3, 4)] == [0, 16]


def test_a_placement_moves_only_the_pages_beyond_the_slice():
    chance, placement, contents = random.Random(0), Placement(), list(range(41))
    for _ in range(200):
        pages = chance.sample(range(1, 41), chance.randint(1, 20))
        count = len(pages) + chance.randint(1, 4)
        beyond = sum(place >= count for place in placement.places(pages))
        swaps = placement.bring_forward([pages, [GONE, *pages[:2]]], count)
        for first, second in swaps:
            contents[first], contents[second] = contents[second], contents[first]
        assert len(swaps) == beyond and max(placement.places(pages)) < count
        assert [contents[place] for place in placement.places(list(range(41)))] == list(range(41))


def test_a_request_that_can_never_fit_is_refused_with_both_sizes():
    scheduler, _ = new_scheduler(most_pages=5)
    scheduler.submit(sequence([1] * 11, 10))
    with pytest.raises(InputError, match="24 tokens of cache, and the pool holds 20"):
        scheduler.submit(sequence([1] * 11, 11))
    with pytest.raises(InputError, match="32 tokens of cache"):
        scheduler.submit(sequence([1] * 11, 10, num_beams=2))


@pytest.mark.parametrize(("rows", "length", "median", "pool"), [(16, 4096, 1000, 512), (64, 32768, 2000, 4096)])
def test_decode_reads_little_beyond_the_live_tokens(rows, length, median, pool):
    chance, read, live = random.Random(0), 0, 0
    for _ in range(20):
        shapes = CardPageShapes(max_rows=rows, prefill_chunk=2048, max_length=length, page_size=128, most_pages=pool)
        scheduler = Scheduler(shapes, Drafter(), 1)
        for _ in range(rows):
            count = min(int(chance.lognormvariate(0, 1) * median) + 1, length - 1000)
            scheduler.submit(sequence([1] * count, 1000, ignore_eos=True))
        while len((batch := scheduler.plan()).rows) < rows or not batch.shape.decodes:
            scheduler.commit(batch, {each: [TokenResult(1)] * count for each, count in batch.reads.items()})
        read, live = read + batch.shape.context_len, live + sum(work.stop for work in batch.rows.values())
    assert 1 <= read / live < 1.3


@pytest.mark.parametrize(("length", "most"), [(4096, 80), (32768, 130)])
def test_a_server_of_16_rows_has_few_graphs(length, most):
    shapes = CardPageShapes(max_rows=16, prefill_chunk=2048, max_length=length, page_size=128, shares_prefixes=True)
    programs = dataclasses.replace(shapes, layer_window=1024).programs(Workload.anything(length, 16, 128256))
    assert len(programs.page_work) + len(programs.steps) + len(programs.sampler_names()) <= most


def test_any_rows_and_any_sharing_have_a_warm_shape_that_holds_them():
    chance = random.Random(0)
    shapes = CardPageShapes(max_rows=256, prefill_chunk=2048, max_length=8192, page_size=128, shares_prefixes=True)
    warmed = set(shapes.programs(Workload.anything(8192, 256, 10)).steps)
    for _ in range(200):
        pages, tables = itertools.count(1), []
        rows, group = int(2 ** chance.uniform(0, 8)), chance.choice([1, 2, 256])
        for row in range(rows):
            if row % group == 0:
                prefix = list(itertools.islice(pages, chance.randint(0, 40)))
            tables.append([*prefix, *itertools.islice(pages, chance.randint(1, 20))])
        shape = shapes.decode_shape(0, 8192, 1, tables)
        assert shape in warmed and shape.rows >= rows
        assert shape.in_place or group == 2
    assert shapes.decode_shape(0, 8192, 1, [list(range(8 * row + 1, 8 * row + 9)) for row in range(20)]).rows == 64


def test_planning_needs_no_torch():
    code = "import sys, optimum_gen.engine.scheduler, optimum_gen.engine.shapes; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
