"""Checks what the user asks for against the model, and turns it into the engine's requests."""

from optimum_gen.text.prompts import PromptReader


class RequestReader(PromptReader):
    """Needs no weights, so a command can refuse bad prompts before it loads any."""
