"""Why a request may have no right answer. The device reports one of these codes in place of a token."""

from optimum_gen.errors import BannedError, GenerationError

NOT_FINITE, ALL_BANNED = -1, -2


def explain(code: int) -> GenerationError:
    if code == ALL_BANNED:
        return BannedError("Every token is banned, by bad_words, no_repeat_ngram_size or min_new_tokens. Ban fewer.")
    return GenerationError(
        "The model's logits are NaN or infinite. Its weights may be damaged, or its numbers may overflow this dtype."
    )
