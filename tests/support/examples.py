"""The code blocks of the manual's pages, as examples that a test can run or parse."""

import re
import shlex
from dataclasses import dataclass

FENCE = re.compile(r"^( *)```(.*)\n((?s:.*?))^\1```$", re.MULTILINE)
DATA_LANGUAGES = ("text", "json", "yaml")  # output and files, which are not run
COMMAND = re.compile(r"^(optimum-gen|python|pip|make|curl) ", re.MULTILINE)


@dataclass(frozen=True)
class Example:
    """One shell command, or one whole block of Python."""

    language: str
    text: str

    @property
    def arguments(self):
        """What follows `optimum-gen` in a shell command. It is empty for any other example."""
        words = shlex.split(self.text, comments=True) if self.language == "sh" else []
        return words[words.index("optimum-gen") + 1 :] if "optimum-gen" in words else []


def examples_of(page):
    """A page's examples, in order. A block in a language that is not known here fails the test."""
    text = page.read_text()
    assert "```" not in FENCE.sub("", text), f"{page} has a code block that does not end."
    examples = []
    for _, language, block in FENCE.findall(text):
        if language == "python":
            examples.append(Example(language, block))
        elif language == "sh":
            lines = block.replace("\\\n", " ").splitlines()
            examples += [Example(language, line.strip()) for line in lines if shlex.split(line, comments=True)]
        else:
            assert language in DATA_LANGUAGES, f"Mark {page}'s block of {language!r} as sh, python or {DATA_LANGUAGES}."
            assert not COMMAND.search(block), f"{page} has a command in a block of {language}. Mark it as sh."
    return examples
