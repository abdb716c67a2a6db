"""Every relative link in the Markdown files, and every page that the source names, exists."""

import functools
import re
from collections import Counter

from support.checkpoints import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("docker/**/*.md")])
SOURCE_FOLDERS = ("optimum_gen", "models", "scripts", "tests", "docker", ".ci")
SOURCE_SUFFIXES = (".py", ".h", ".cpp", ".toml", ".Dockerfile", "")
FENCED = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\(([^)\s]+)\)")
DOCS_PATH = re.compile(r"(?<![\w/])docs/[\w/-]+\.(?:md|svg)(?:#[\w-]+)?")


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors_in(text):
    """As GitHub names headings: in lower case, without punctuation, and with a number on each repeat."""
    headings = re.findall(r"^#+ (.*)$", text, re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{repeat}" if repeat else name for name, count in counts.items() for repeat in range(count)}


@functools.cache
def anchors(page):
    return anchors_in(prose(page))


def resolves(link, source, folder):
    name, _, anchor = link.partition("#")
    target = (folder / name).resolve() if name else source
    return target.exists() and (not anchor or anchor in anchors(target))


def test_anchors_are_named_as_on_github():
    assert anchors_in("# `results.json`\n## What's new?\n## What's new?") == {"resultsjson", "whats-new", "whats-new-1"}


def test_every_relative_link_resolves():
    links = [(page, link) for page in PAGES for link in LINK.findall(prose(page)) if "://" not in link]
    assert links
    assert [f"{page.relative_to(ROOT)}: {link}" for page, link in links if not resolves(link, page, page.parent)] == []


def test_every_docs_path_that_is_named_resolves():
    files = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*") if path.suffix in SOURCE_SUFFIXES]
    files = [ROOT / "Makefile", ROOT / "pyproject.toml", *PAGES, *(path for path in files if path.is_file())]
    named = [(file, path) for file in files for path in DOCS_PATH.findall(file.read_text("utf-8", errors="replace"))]
    assert named
    assert [f"{file.relative_to(ROOT)}: {path}" for file, path in named if not resolves(path, file, ROOT)] == []
