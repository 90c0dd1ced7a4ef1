"""The error that users are meant to see."""

FAILED = 2
"""The exit status of every command after an error."""


class TracecrfError(Exception):
    """A fault in the input, options or environment. Commands print its message alone, with no traceback."""
