"""A plan, as the lines that `optimum-gen plan` prints."""

from collections import Counter

from optimum_gen.planning.drafts import Drafting
from optimum_gen.planning.footprint import Footprint
from optimum_gen.planning.plan import Plan
from optimum_gen.planning.sizes import in_units

COLUMNS = ("rank", "query heads", "KV heads", "weights", "cache", "logits", "graphs", "other", "headroom")
MOST_LISTED_GRAPHS = 10  # a server has dozens, which would push the memory table off the screen


def describe(plan: Plan) -> list[str]:
    return [*_job(plan), "", *_memory(plan), "", *_graphs(plan), "", *_step_bytes(plan), "", *_ceiling(plan)]


def _job(plan: Plan) -> list[str]:
    precision = f"FP8 from {plan.options.dtype}" if plan.layout.uses_fp8 else plan.options.dtype
    if plan.layout.format is not None and not plan.layout.uses_fp8:
        precision = f"{precision}, with {plan.layout.format.name} weights"
    server = f"A server, warmed up for any prompt within {plan.options.max_length} tokens. Its ceiling is for:"
    return [
        f"The language model has {plan.layout.parameters:,} parameters.",
        *([server] if plan.is_server else []),
        f"Batch {plan.options.batch_size}, {plan.prompt_tokens} tokens in and {plan.new_tokens} out, in {precision}.",
        _cache(plan),
        *_kept(plan),
    ]


def _kept(plan: Plan) -> list[str]:
    own = max(plan.footprints, key=lambda each: each.cache(plan.shapes, plan.capacity))
    counts = Counter(filter(None, own.values_per_position))
    layers = " and ".join(f"{count} x {values}" for values, count in counts.items())
    lines = [f"On each card, one token's KV cache is {layers} values (layers x width)."] if counts else []
    if own.state_per_text:
        each, count = in_units(own.state_per_text), own.states(plan.shapes) // own.state_per_text
        lines.append(f"Recurrent layers keep a state of {each} for each sequence, and the cache holds {count} of them.")
    return lines


def _cache(plan: Plan) -> str:
    if plan.pool is None:
        return f"The cache holds {plan.shapes.max_rows} x {plan.capacity} positions."
    pages, size = plan.shapes.pool_pages(plan.capacity), plan.shapes.page_size
    line = f"The cache is a pool of {pages} pages of {size} tokens: {_sequences(plan, pages * size)}."
    if plan.shapes.layer_window:
        line += f" The windowed layers keep {plan.shapes.window_pool_pages(plan.capacity)} pages."
    return line


def _sequences(plan: Plan, tokens: int) -> str:
    length = plan.prompt_tokens + plan.new_tokens
    return f"{tokens} tokens, or {plan.texts_within(tokens)} sequences of {length} tokens"


def _memory(plan: Plan) -> list[str]:
    rows = [COLUMNS, *(_row(plan, footprint) for footprint in plan.footprints)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"Memory per card, of {in_units(plan.card.memory)}. Activations must fit in the headroom."]
    lines += ["  " + "  ".join(map(str.rjust, row, widths)) for row in rows]
    if isinstance(first := plan.footprints[0], Drafting):
        weights, cache = in_units(first.draft.weights), in_units(first.draft_cache(plan.shapes, plan.capacity))
        lines.append(f"On rank 0, drafting takes {weights} of the weights and {cache} of the cache.")
    if plan.layout.uses_fp8:
        loading = max(footprint.weights_while_loading for footprint in plan.footprints)
        lines.append(f"While they are quantized, one at a time, the weights take up to {in_units(loading)} a card.")
    if pool := plan.pool:
        gathered = max(own.gathered(plan.shapes, plan.capacity) for own in plan.footprints)
        lines.append(f"Of the headroom, the pages that a step gathers take up to {in_units(gathered)}.")
        if (refusal := pool.refusal) or not (plan.weights_load and plan.texts_within(pool.tokens)):
            lines.append(f"This run does not fit. {refusal or ''}".rstrip())
        return [*lines, f"Largest pool that leaves room for activations: {_sequences(plan, pool.most_tokens)}"]
    largest = plan.largest_batch()
    if largest < plan.options.batch_size:
        lines.append("This run does not fit.")
    return [*lines, f"Largest batch that fits, with no headroom left: {largest}"]


def _row(plan: Plan, own: Footprint) -> tuple[str, ...]:
    shapes, programs = plan.shapes, plan.programs
    state = (own.weights, own.cache(shapes, plan.capacity), own.logits(shapes))
    sizes = (*state, own.graphs(programs), own.small_tensors(shapes, programs), plan.headroom(own))
    return (str(own.shard.rank), _span(own.shard.own_heads), _span(own.shard.own_kv_heads), *map(in_units, sizes))


def _span(heads: range) -> str:
    return f"{heads[0]}-{heads[-1]}" if len(heads) > 1 else str(heads[0])


def _graphs(plan: Plan) -> list[str]:
    graphs = plan.graphs()
    hint = "" if plan.options.wants_graphs else " (they are turned off)"
    lines = [f"Graphs that warm-up builds on each card: {len(graphs)}{hint}"]
    if len(graphs) <= MOST_LISTED_GRAPHS or plan.options.verbose:
        lines += [f"  {name}" for name in graphs]
    else:
        lines.append("  --verbose lists them.")
    if plan.options.wants_graphs and (uncaptured := len(plan.programs) - len(graphs)):
        lines.append(f"Shapes that run uncaptured, to save memory: {uncaptured}")
    return lines


def _step_bytes(plan: Plan) -> list[str]:
    is_sparse = any(getattr(kind.state, "index_width", 0) for kind in plan.layout.architecture.layers)
    step, bound = plan.step_bytes(), "about" if plan.reads_as_stored and not is_sparse else "at least"
    lines = [
        f"A decode step moves {bound} {in_units(round(step.moved))} a card, which is {step.ratio:.2f} times the least "
        "possible. This is a count, not a timing."
    ]
    if is_sparse:
        lines.append("It leaves out the scores of sparse attention's indexer.")
    if not plan.reads_as_stored:
        lines.append("It leaves out any widening of experts or of the cache, and experts that run although not chosen.")
    return lines


def _ceiling(plan: Plan) -> list[str]:
    prefill, decode = plan.prefill(), plan.decode()
    lines = [
        "Ceiling, from the card's peak bandwidth and FLOPs. It is not a measurement, and real runs are slower.",
        f"  prompts      at least {prefill.seconds * 1000:.2f} ms, limited by {prefill.limit}",
        f"  decode step  at least {decode.seconds * 1000:.2f} ms, limited by {decode.limit}",
        f"  throughput   at most {plan.tokens_per_second():.0f} tokens/second",
    ]
    if plan.shapes.draft_tokens:
        lines.append("  This counts one token a step. Accepted drafts can exceed it.")
    return lines
