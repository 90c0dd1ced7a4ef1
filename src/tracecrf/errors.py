"""The error that users are meant to see."""


class TracecrfError(Exception):
    """A fault in the input, options or environment. Commands print its message alone, with no traceback."""
