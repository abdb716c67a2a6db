"""How to divide some cards into replicas and ranks."""

from collections.abc import Callable

from optimum_gen.errors import InputError
from optimum_gen.planning.plan import Plan

CARDS_A_HOST = 8  # a replica stays on one host
ACTIVATIONS = 0.1  # of a card, as a pool leaves


def recommend(cards: int, plan_for: Callable[[int], Plan]) -> tuple[Plan | None, list[str]]:
    """The plan of one replica, if any split fits, and the lines that explain it. `plan_for` takes the ranks.

    The fewest ranks that fit win: replicas exchange nothing, and ranks meet twice in every layer.
    """
    host = cards if cards < CARDS_A_HOST else CARDS_A_HOST
    candidates = [ranks for ranks in range(1, host + 1) if not host % ranks or not CARDS_A_HOST % ranks]
    best, lines = None, [f"Splits of {cards} cards. Ceilings leave out the traffic between ranks."]
    for ranks in candidates:
        try:
            plan = plan_for(ranks)
        except InputError as error:
            if ranks == 1:  # then it is not about the split
                raise
            verdict = f"cannot run. {error}"
        else:
            ceiling = cards // ranks * plan.tokens_per_second()
            verdict = f"fits, at most {ceiling:.0f} tokens/second in all" if fits(plan) else "does not fit"
            best = best or (plan if fits(plan) else None)
        idle = f" ({cards % ranks} idle)" if cards % ranks else ""
        lines.append(f"  {cards // ranks} x {ranks} {'card' if ranks == 1 else 'cards'}{idle}: {verdict}")
    if best is None:
        return None, [*lines, "No split fits. Lower --batch_size or the lengths, quantize, or span hosts with `spawn`."]
    return best, lines


def fits(plan: Plan) -> bool:
    """Whether a whole batch of its texts does, beside the activations."""
    if not plan.weights_load:
        return False
    if plan.pool is not None:
        return not plan.pool.refusal and plan.texts_within(plan.pool.tokens) >= plan.shapes.max_rows
    return all(plan.headroom(each) >= ACTIVATIONS * plan.card.memory for each in plan.footprints)
