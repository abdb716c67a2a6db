import pytest

from optimum_gen import InputError
from optimum_gen.layers.moe import Mixture
from optimum_gen.parallel.plan import KEY_VALUE, QUERY, WIDTH, Shard, by_input, by_kv_head, by_output

LAYOUTS = [(8, 8), (8, 4), (8, 2), (9, 3), (48, 4), (71, 1), (128, 8)]


def shards(heads, kv_heads, ranks, head_dim=2):
    return [Shard(heads, kv_heads, head_dim, rank, ranks) for rank in range(ranks)]


def kept(split, shard, labels):
    return [labels[index] for run in split.runs(shard, len(labels)) for index in run]


@pytest.mark.parametrize(("heads", "kv_heads"), LAYOUTS)
def test_each_query_head_lives_once_beside_its_kv_head(heads, kv_heads):
    for ranks in range(1, heads + 1):
        plan = shards(heads, kv_heads, ranks)
        assert [head for shard in plan for head in shard.own_heads] == list(range(heads))
        for shard in plan:
            group, remainder = divmod(len(shard.own_heads), len(shard.own_kv_heads))
            assert group > 0 == remainder
            read = [shard.own_kv_heads[index // group] for index in range(len(shard.own_heads))]
            assert read == [head // (heads // kv_heads) for head in shard.own_heads]


def test_starcoder2_15b_puts_six_query_heads_on_each_of_eight_ranks():
    assert [(len(shard.own_heads), *shard.own_kv_heads) for shard in shards(48, 4, 8)] == [
        (6, rank // 2) for rank in range(8)
    ]


@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 8])
@pytest.mark.parametrize(("heads", "kv_heads"), LAYOUTS)
def test_fused_layouts_come_out_as_own_queries_keys_and_values(heads, kv_heads, ranks):
    def features(kind, numbers):
        return [(kind, number, feature) for number in numbers for feature in range(2)]

    group = heads // kv_heads
    in_blocks = features("q", range(heads)) + features("k", range(kv_heads)) + features("v", range(kv_heads))
    by_head = [
        label
        for head in range(kv_heads)
        for label in features("q", range(head * group, (head + 1) * group))
        + features("k", [head])
        + features("v", [head])
    ]
    for shard in shards(heads, kv_heads, ranks):
        own = features("q", shard.own_heads) + features("k", shard.own_kv_heads) + features("v", shard.own_kv_heads)
        assert kept(by_output(QUERY, KEY_VALUE, KEY_VALUE), shard, in_blocks) == own
        assert kept(by_kv_head(), shard, by_head) == own


def test_an_uneven_width_is_covered_and_a_fused_gate_stays_with_its_up():
    plan, width = shards(8, 8, 3), list(range(131))
    pieces = [kept(by_input(WIDTH), shard, width) for shard in plan]
    assert [len(piece) for piece in pieces] == [43, 44, 44]
    assert [feature for piece in pieces for feature in piece] == width
    assert [kept(by_output(WIDTH, WIDTH), shard, width * 2) for shard in plan] == [piece * 2 for piece in pieces]


def test_more_ranks_than_query_heads_are_refused():
    with pytest.raises(InputError, match="8 query heads, too few for 9 ranks"):
        Shard(8, 2, 4, rank=0, ranks=9)


def test_whole_experts_are_dealt_out_until_ranks_outnumber_them():
    mixture = Mixture(layers=[0], experts=5, top_k=2, hidden_size=4, width=4, activation="silu")
    assert [list(mixture.own_experts(rank, 3)) for rank in range(3)] == [[0], [1, 2], [3, 4]]
    with pytest.raises(InputError, match="5 experts, too few for 6 ranks"):
        mixture.own_experts(0, 6)
