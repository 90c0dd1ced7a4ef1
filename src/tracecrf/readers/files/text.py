"""Turns the bytes of a file into plain text, however it was saved."""

import codecs
import json
import re
from collections.abc import Callable

MAGIC_SIZE = 8


class Text:
    """Turns bytes into UTF-8 with plain line ends."""

    def __init__(self, check_head: Callable[[bytes], None], padding: bytes = b"") -> None:
        self._check_head = check_head
        self._padding = padding
        self._head: bytes | None = b""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._after_return = False

    def convert(self, data: bytes, final: bool = False) -> bytes:
        if self._head is not None:
            data = self._head = (self._head + data).lstrip(self._padding)
            if len(data) < MAGIC_SIZE and not final and not data[1:].endswith(b"\n"):
                return b""
            self._head = None
            self._check_head(data)
            if data[:1] >= b"\xef":
                self._decoder = codecs.getincrementaldecoder(json.detect_encoding(data))("replace")
        if self._decoder:
            data = self._decoder.decode(data, final).encode()
        if data:
            follows_return, self._after_return = self._after_return, data.endswith(b"\r")
            data = data.removeprefix(b"\n") if follows_return else data
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def undecorate(text: bytes) -> bytes:
    """Without the colours of a terminal, the fences of Markdown, and the no-break spaces of a web page."""
    if b"`" in text and b"```" in text:  # One byte is far quicker to look for.
        text = re.sub(rb"(?m)^```\w*$", b"", text)
    if b"\x1b" in text:
        text = re.sub(rb"\x1b\[[0-9;]*m", b"", text)
    return text.replace(b"\xc2\xa0", b" ") if b"\xc2" in text else text
