"""The lines of a prompt file, within the limit on a record's size."""

from collections.abc import Iterator

from optimum_gen.files.text import TextFile

MAX_RECORD_CHARACTERS = 4_000_000
TOO_LARGE = f"the record has more than {MAX_RECORD_CHARACTERS:,} characters, which is the limit"


class Malformed(Exception):
    """A fault in a file, and the line that it is on."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"{line}: {cause.rstrip('.')}.")


def pieces_of(file: TextFile) -> Iterator[str]:
    """Each line, in several pieces if it is longer than a record may be."""
    return file.pieces(MAX_RECORD_CHARACTERS + 2)


def lines_of(file: TextFile) -> Iterator[str]:
    """Each line, with its line feed."""
    for number, line in enumerate(pieces_of(file), start=1):
        if len(line.removesuffix("\n")) > MAX_RECORD_CHARACTERS:
            raise Malformed(number, TOO_LARGE)
        # Files that were joined keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
        yield line.lstrip("\ufeff").removesuffix("\x1a")
