"""Which steps Gaudi captures. A plan asks too, so this file needs no Gaudi software."""

from optimum_gen.options import Options

# A graph never frees what a collective wrote, so on several cards it keeps every layer's partial sums: 2.5 MiB a token
# for Llama 70B. The wider a step, the more that costs, and the less of its time a replay saves.
WIDEST_WITH_COLLECTIVES = 256


def is_worth_a_graph(options: Options, ranks: int, is_decode: bool, tokens: int) -> bool:
    return is_decode or (not options.limit_hpu_graphs and (ranks == 1 or tokens <= WIDEST_WITH_COLLECTIVES))
