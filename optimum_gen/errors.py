"""Errors that reach the user as one message, without a traceback."""

import numbers
from typing import Any


class InputError(ValueError):
    """Something the user gave is wrong. The commands print the message and exit 2."""


class GenerationError(RuntimeError):
    """One request has no right answer, as when its logits are NaN. The rest of its batch goes on."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.completions: list[Any] = []  # from `generate`: what it would have returned, with None for what failed


class BannedError(GenerationError, InputError):
    """A request's own bans left it nothing to say."""


class DeviceMemoryError(MemoryError):
    """The device ran out of memory. The message names the settings to lower."""


class DroppedError(RuntimeError):
    """A request was lost with a step that failed. The caller that ran the step gets the cause itself."""

    def __init__(self, cause: BaseException) -> None:
        super().__init__("The request was dropped, because a step that it shared failed.")
        self.__cause__ = cause


def require_integer(name: str, value: object, least: int, most: int | None = None) -> None:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or value < least or (most is not None and value > most):  # type: ignore[operator]
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise InputError(f"{name} must be a whole number {bounds}; got {value!r:.60}.")


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for quoting in a message of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
