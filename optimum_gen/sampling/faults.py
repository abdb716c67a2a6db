"""Why a request may have no right answer. The device reports one of these codes in place of a token."""

from optimum_gen.errors import BannedError, GenerationError

NOT_FINITE, ALL_BANNED = -1, -2
BANS = "bad_words, no_repeat_ngram_size, allowed_token_ids, min_new_tokens"


def explain(code: int, constraint: str | None = None, fault: str = "") -> GenerationError:
    """`constraint` is the name of the request's, and `fault` what its matcher says."""
    if code == ALL_BANNED and constraint:
        bans = f"{BANS} or stop_token_ids ban every token that it allows."
        return BannedError(f"The text cannot go on under its {constraint}: {fault or bans}")
    if code == ALL_BANNED:
        return BannedError(f"Every token is banned, by {BANS} or the generation config. Ban fewer.")
    return GenerationError(
        "The model's logits are NaN or infinite. Its weights may be damaged, or its numbers may overflow this dtype."
    )
