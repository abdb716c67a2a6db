"""The limits of the store of responses."""

import random

from optimum_gen.server.response_store import ClientResponses, ResponseStore, StoredResponse


def test_the_store_keeps_the_most_recently_used_that_fit():
    draw = random.Random(0)
    max_responses, max_bytes = 5, 6000
    store = ResponseStore(max_responses, max_bytes)
    clients = [ClientResponses(store, key) for key in (b"", b"other")]
    added, expected = {}, []  # the least recently used comes first
    for number in range(400):
        response = StoredResponse([b"a" * draw.choice([0, 10, 2000, max_bytes])], {f"item {number}": b"%d" % number})
        added[number] = response
        clients[number % 2].add(f"response {number}", response)
        if response.size <= max_bytes:
            expected.append(number)
        while len(expected) > max_responses or sum(added[each].size for each in expected) > max_bytes:
            del expected[0]

        asked = draw.randint(max(number - 8, 0), number)
        owner, stranger = clients[asked % 2], clients[1 - asked % 2]
        assert (stranger.response(f"response {asked}"), stranger.item(f"item {asked}")) == (None, None)
        found = owner.response(f"response {asked}"), owner.item(f"item {asked}")
        assert found == ((added[asked], b"%d" % asked) if asked in expected else (None, None))
        if asked in expected:
            expected.remove(asked)
            expected.append(asked)
    assert len(store._response_ids) == len(expected)
