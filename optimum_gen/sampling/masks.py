"""A mask says which tokens may come next, with one bit for each, in words of 32 bits."""

from collections.abc import Iterable

WORD_BITS = 32


def mask_bytes(vocab_size: int) -> int:
    return -(-vocab_size // WORD_BITS) * WORD_BITS // 8


def has_bit(mask: bytearray | memoryview, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


def set_bits(mask: bytearray | memoryview, tokens: Iterable[int], allowed: bool) -> None:
    for token in tokens:
        byte, bit = divmod(token, 8)
        if 0 <= byte < len(mask):
            mask[byte] = mask[byte] & ~(1 << bit) | allowed << bit


def keep_only(mask: bytearray | memoryview, tokens: Iterable[int]) -> None:
    """Clear every bit but those of `tokens`, which stay as they are."""
    kept = [token for token in tokens if has_bit(mask, token)]
    mask[:] = bytes(len(mask))
    set_bits(mask, kept, allowed=True)
