"""Text that every installation has, for comparing a model with its quantized copy."""

from pydoc_data.topics import topics


def reference_prose() -> str:
    """Python's language reference, with its whitespace collapsed."""
    # Long topics repeat the short ones, so each paragraph is taken once.
    return "\n\n".join(dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")))
