"""Which encoding a file that someone saved is in."""

from charset_normalizer import CharsetMatch, from_bytes

SAMPLE_BYTES = 1 << 16
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def guess_encoding(data: bytes) -> CharsetMatch | None:
    return from_bytes(data[:SAMPLE_BYTES], cp_isolation=ENCODINGS).best()
