"""How to divide some cards into replicas and ranks."""

from collections.abc import Callable

from optimum_gen.errors import InputError
from optimum_gen.planning.plan import Plan

CARDS_A_HOST = 8  # a replica stays on one host
ACTIVATIONS = 0.1  # of a card, as a pool leaves
LEAST_SHARE_OF_HIGHEST = 0.5  # a judgement of what the traffic between ranks can cost, not a measurement


def recommend(cards: int, plan_for: Callable[[int], Plan]) -> tuple[Plan | None, list[str]]:
    """The plan of one replica, if any split fits, and the lines that explain it. `plan_for` takes the ranks.

    Few ranks are best: replicas exchange nothing, and ranks meet twice in every layer. But weights that almost fill a
    card leave a server only a small batch, so a split whose ceiling is far below another's is passed over.
    """
    host = cards if cards < CARDS_A_HOST else CARDS_A_HOST
    candidates = [ranks for ranks in range(1, host + 1) if not host % ranks or not CARDS_A_HOST % ranks]
    lines = [f"Splits of {_cards(cards)}, as replicas x cards. Ceilings leave out the traffic between ranks."]
    fitting: list[tuple[Plan, float]] = []
    for ranks in candidates:
        try:
            plan = plan_for(ranks)
        except InputError as error:
            if ranks == 1:  # then it is not about the split
                raise
            verdict = f"cannot run. {error}"
        else:
            verdict = "does not fit"
            if fits(plan):
                ceiling = cards // ranks * plan.tokens_per_second()
                fitting.append((plan, ceiling))
                verdict = f"fits at batch size {plan.options.batch_size}, at most {ceiling:.0f} tokens/second in all"
        idle = f" ({cards % ranks} idle)" if cards % ranks else ""
        lines.append(f"  {cards // ranks} x {_cards(ranks)}{idle}: {verdict}")
    if not fitting:
        return None, [*lines, f"No split fits. Lower --batch_size or the lengths, quantize, or {_wider(cards)}."]
    highest = max(ceiling for _, ceiling in fitting)
    best = next(plan for plan, ceiling in fitting if ceiling >= LEAST_SHARE_OF_HIGHEST * highest)
    if len(fitting) > 1:
        lines.append("That traffic takes time, so the narrowest split with at least half the top ceiling is chosen.")
    return best, lines


def _wider(cards: int) -> str:
    return "use more --cards" if cards < CARDS_A_HOST else "span hosts with `spawn`"


def _cards(count: int) -> str:
    return "1 card" if count == 1 else f"{count} cards"


def fits(plan: Plan) -> bool:
    """Whether a whole batch of its texts does, beside the activations."""
    if not plan.weights_load:
        return False
    if plan.pool is not None:
        return not plan.pool.refusal and plan.texts_within(plan.pool.tokens) >= plan.shapes.max_rows
    return all(plan.headroom(each) >= ACTIVATIONS * plan.card.memory for each in plan.footprints)
