"""Text that every installation has: some to calibrate a model on, and other text to score it on."""

import ast
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from pydoc_data.topics import topics

# Files of the standard library. No file is in both lists.
SCORED_FILES = ("calendar", "configparser", "fractions", "ipaddress", "shutil", "tarfile")
CALIBRATION_FILES = (
    *("argparse", "ftplib", "difflib", "doctest", "heapq", "imaplib", "mailbox", "pathlib", "pdb", "pickletools"),
    *("pydoc", "random", "smtplib", "statistics", "subprocess", "textwrap", "threading", "typing", "zipfile"),
)
CHARACTERS_PER_TOKEN = 8  # more than any tokenizer averages, so that a window is full
Encode = Callable[[str], list[int]]


def reference_prose() -> str:
    """Python's language reference, with its whitespace collapsed."""
    return _paragraphs(topics.values())


def reference_code() -> str:
    return "\n".join(_sources(SCORED_FILES))


def scored_windows(encode: Encode, count: int, size: int) -> list[list[int]]:
    """Half prose and half code, none of which `calibration_windows` gives."""
    return spread(reference_prose(), encode, count // 2, size) + spread(reference_code(), encode, count // 2, size)


def calibration_windows(encode: Encode, count: int, size: int) -> list[list[int]]:
    """An eighth is everyday writing in several languages, a quarter is code, and the rest is its documentation."""
    everyday = Path(__file__).with_name("everyday.txt").read_text(encoding="utf-8")
    sources = _sources(CALIBRATION_FILES)
    documentation = _paragraphs(docstring for source in sources for docstring in _docstrings(source))
    windows = spread(everyday, encode, count // 8, size) + spread("\n".join(sources), encode, count // 4, size)
    return windows + spread(documentation, encode, count - len(windows), size)


def spread(text: str, encode: Encode, count: int, size: int) -> list[list[int]]:
    """Windows of at most `size` tokens, which start at even distances in the text."""
    starts = (len(text) * index // count for index in range(count))
    return [encode(text[start : start + CHARACTERS_PER_TOKEN * size])[:size] for start in starts]


def _sources(names: Iterable[str]) -> list[str]:
    """Newer versions of Python have turned some of the files into packages."""
    files = (Path(sysconfig.get_path("stdlib"), f"{name}.py") for name in names)
    return [file.read_text(encoding="utf-8") for file in files if file.exists()]


def _docstrings(source: str) -> list[str]:
    documented = (
        node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
    )
    return [docstring for node in documented if (docstring := ast.get_docstring(node))]


def _paragraphs(texts: Iterable[str]) -> str:
    # Long texts repeat the short ones, so each paragraph is taken once.
    return "\n\n".join(dict.fromkeys(" ".join(part.split()) for text in texts for part in text.split("\n\n")))
