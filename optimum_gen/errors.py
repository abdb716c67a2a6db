"""Errors that reach the user as one message, without a traceback."""


class InputError(ValueError):
    """Something the user gave is wrong. The commands print the message and exit 2."""


class DeviceMemoryError(MemoryError):
    """The device ran out of memory. The message names the settings to lower."""
