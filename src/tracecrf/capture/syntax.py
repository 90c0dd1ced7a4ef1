"""Writes calls as strace does."""

import os
import pwd
import re
import signal
import socket
import time
from contextlib import suppress

from tracecrf.readers.calls import error_name
from tracecrf.readers.objects import AT_FDCWD

_ESCAPES = {b'"': rb"\"", b"\\": rb"\\", b"\n": rb"\n", b"\t": rb"\t", b"\r": rb"\r"}
_ACCESS_MODES = ("O_RDONLY", "O_WRONLY", "O_RDWR", "O_ACCMODE")
_OPEN_FLAGS = ("O_CREAT", "O_EXCL", "O_TRUNC", "O_APPEND", "O_CLOEXEC", "O_PATH", "O_TMPFILE", "O_DIRECTORY")
_CLONE_FLAGS = {0x100: "CLONE_VM", 0x200: "CLONE_FS", 0x400: "CLONE_FILES", 0x10000: "CLONE_THREAD"}


def note(thread: int, text: str, seconds: float | None = None) -> bytes:
    """A line of our own, in the form of strace's lines about exits."""
    return f"{thread:<5} {seconds or time.time():.6f} +++ {text} +++\n".encode()


def attached(
    program: bytes, cwd: bytes, uid: int, family: tuple[int, int] | None = None, workload: str = ""
) -> str:
    """The note for all that a thread did before we came. `family` is its parent and its leader."""
    name = str(uid)
    with suppress(KeyError):
        name = pwd.getpwuid(uid).pw_name
    text = f"attached exe={quoted(program)} cwd={quoted(cwd)}"
    text += f" ppid={family[0]} tgid={family[1]}" if family else ""
    text += f" user={quoted(os.fsencode(name))}"
    return text + (f" workload={quoted(os.fsencode(workload))}" if workload else "")


def real_path(path: bytes) -> str:
    """As `strace -y` writes it after a descriptor."""
    return "<" + quoted(path)[1:-1].replace("<", r"\074").replace(">", r"\076") + ">" if path else ""


def quoted(text: bytes) -> str:
    escaped = re.sub(rb'[^ -~]|["\\]', lambda match: _ESCAPES.get(match[0], b"\\%03o" % match[0][0]), text)
    return f'"{escaped.decode()}"'


def result(value: int) -> str:
    return f"-1 {error_name(str(-value))}" if value < 0 else str(value)


def ending(status: int) -> str:
    if not (number := status & 0x7F):
        return f"+++ exited with {status >> 8} +++"
    name = signal.Signals(number).name if number < 32 else f"SIGRT_{number - 32}"
    return f"+++ killed by {name} +++"


def folder(descriptor: int) -> str:
    return "AT_FDCWD" if descriptor == AT_FDCWD else str(descriptor)


def user(number: int) -> str:
    return str(number if number == -1 else number % 2**32)


def open_flags(flags: int) -> str:
    """Those that say what is done to the file."""
    names = [name for name in _OPEN_FLAGS if flags & getattr(os, name) == getattr(os, name)]
    return "|".join([_ACCESS_MODES[flags & 3], *names])


def clone_flags(flags: int) -> str:
    """Those that say what the child shares."""
    return "|".join(name for flag, name in _CLONE_FLAGS.items() if flags & flag) or "0"


def address(raw: bytes) -> str:
    family, port = int.from_bytes(raw[:2], "little"), int.from_bytes(raw[2:4], "big")
    if family == socket.AF_INET and len(raw) >= 16:
        host = socket.inet_ntop(family, raw[4:8])
        return f'{{sa_family=AF_INET, sin_port=htons({port}), sin_addr=inet_addr("{host}")}}'
    if family == socket.AF_INET6 and len(raw) >= 24:
        host = socket.inet_ntop(family, raw[8:24])
        return f'{{sa_family=AF_INET6, sin6_port=htons({port}), inet_pton(AF_INET6, "{host}", &sin6_addr)}}'
    if family == socket.AF_UNIX and len(raw) > 2:
        path = quoted(raw[2:].partition(b"\0")[0]) if raw[2] else f"@{quoted(raw[3:])}"
        return f"{{sa_family=AF_UNIX, sun_path={path}}}"
    return f"{{sa_family={family:#x}}}"
