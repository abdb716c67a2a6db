"""Speed with the default prompt lookup over speed without: batch 1, greedy, tuned, end to end, best of three.

The prompts are fixed chat requests. Output that loops would flatter drafting, so each task also reports the share of
its output's 8-grams that occur earlier in the same output.
"""

from functools import partial

from optimum_gen import Generator, SamplingParams

from ._timing import PLAIN, TUNED, best_seconds

CODE = '''def load_orders(path):
    """Read orders from a CSV file and return them grouped by customer."""
    orders = {}
    with open(path, newline="") as handle:
        for row in csv.DictReader(handle):
            customer = row["customer_id"].strip()
            if not customer:
                logger.warning("Skipping an order without a customer: %s", row)
                continue
            amount = Decimal(row["unit_price"]) * int(row["quantity"])
            placed = datetime.fromisoformat(row["placed_at"])
            orders.setdefault(customer, []).append((placed, amount))
    return orders
'''
LETTER = (
    "Dear tenants, the water in the building will be turned of on Tuesday between nine in the morning and two in the "
    "afternoon, while the plumbers replace the main valve in the basement. Please fill a few bottles the night before, "
    "and do not run you're washing machine during that time. If the work finishes early, we will put up a notice "
    "beside the front door. We are sorry for the trouble and thank you for your patience."
)
TASKS = {
    "rewriting": [
        f"Rewrite this function so that it is named read_orders. Change nothing else.\n\n```python\n{CODE}```",
        f"Correct the spelling mistakes in this letter, and write out the whole corrected letter.\n\n{LETTER}",
    ],
    "free writing": [
        "Explain how a refrigerator keeps food cold.",
        "Write a short story about a lighthouse keeper who finds a map.",
    ],
}
NGRAM = 8
PARAMS = SamplingParams(max_new_tokens=160)


def measure(model: str) -> dict[str, float]:
    plain = Generator.from_pretrained(model, **PLAIN)
    drafting = Generator.from_pretrained(model, **TUNED)
    figures = {}
    for task, texts in TASKS.items():
        prompts = [plain.processor.encode_chat([{"role": "user", "content": text}]) for text in texts]
        before = drafting.session.stats()
        completions = plain.generate(prompts, PARAMS)
        if drafting.generate(prompts, PARAMS) != completions:
            raise RuntimeError("drafting changed the output")
        runs = {
            "plain": partial(plain.generate, prompts, PARAMS),
            "drafting": partial(drafting.generate, prompts, PARAMS),
        }
        best, after = best_seconds(runs, rounds=3), drafting.session.stats()
        accepted, drafted = after.accepted - before.accepted, after.drafted - before.drafted
        figures[f"{task}: speed-up"] = best["plain"] / best["drafting"]
        figures[f"{task}: share of draft tokens accepted"] = accepted / max(drafted, 1)
        figures[f"{task}: new tokens"] = sum(len(completion.token_ids) for completion in completions)
        figures[f"{task}: share of output that repeats itself"] = max(
            _repetition(each.token_ids) for each in completions
        )
    return figures


def _repetition(tokens: list[int]) -> float:
    grams = [tuple(tokens[start : start + NGRAM]) for start in range(len(tokens) - NGRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0
