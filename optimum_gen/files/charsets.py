"""Which encoding a file that someone saved is in."""

from charset_normalizer import CharsetMatch, from_bytes

SAMPLE_BYTES = 1 << 16
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
UNMARKED = ["utf_16_le", "utf_16_be"]  # nearly any bytes pass for these, so it takes a zero among them


def guess_encoding(data: bytes) -> CharsetMatch | None:
    names = ENCODINGS + (UNMARKED if b"\0" in data else [])
    cuts = (SAMPLE_BYTES, SAMPLE_BYTES - 2)  # one of them may split a surrogate pair
    return next(filter(None, (from_bytes(data[:cut], cp_isolation=names).best() for cut in cuts)), None)
