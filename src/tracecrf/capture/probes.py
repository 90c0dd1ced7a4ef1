"""The bpftrace program, and the records that it prints.

A record starts with a word of 64 bits. That is all there is of most calls:

    0 | thread (22 bits) | call (9) | error (10) | microseconds (22)

Any other record is long:

    1 | thread (22 bits) | the number of further words (19) | microseconds (22)
    call (32) | result (32)
    first number (32) | second number (32)
    the words of a socket address, or of one or two paths

A line is `CPU MICROSECONDS RECORDS WORDS OFFSET HEX`: part of a CPU's log, which holds so many words, and has
had so many records in all. A path thus reaches us as digits, and no byte of it can pass for anything else.
"""

import errno
import os
import platform
from enum import IntEnum
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import jinja2

from tracecrf.capture.selection import DECODED_CALLS
from tracecrf.readers.calls import numbered_calls
from tracecrf.readers.objects import LAYOUTS

THREAD_SHIFT, CALL_SHIFT, ERROR_SHIFT = 41, 32, 22
TIME_MASK = (1 << ERROR_SHIFT) - 1
BARE, COMPAT, EXEC, EXIT = 1 << 31, 1 << 30, (1 << 32) - 2, (1 << 32) - 1
"""A long record's call: its arguments were not read; it is a 32-bit call; a program starts; a thread ends."""
ANSWER, NEXT_CHILD, ANSWERED = 1 << 32, 0, "answered"
"""What we can tell the probes besides a thread's number: say that you hear; trace the caller's next child."""
PATH_MAX, ADDRESS_MAX = 4096, 110
PATH_WORDS, ADDRESS_WORDS, LINE_WORDS, FLUSH_WORDS = PATH_MAX // 8 + 1, 15, 32, 256
LOG_WORDS = FLUSH_WORDS + 2 * PATH_WORDS + LINE_WORDS
"""Linux 6.1 verifies a loop turn by turn, and refuses a probe whose log is much longer."""
FLUSHES, HEARTBEATS = 99, 20
"""In a second."""
EXITS = ("exit", "exit_group")


class Machine(NamedTuple):
    architecture: str
    compat_architecture: str
    is_compat: str
    call: str
    """This and the next two are fields of `struct pt_regs`."""
    arguments: list[str]
    compat_arguments: list[str]
    stack_tops: tuple[int, ...]
    """As the kernel may have been built. If it is none of these, the probes do not answer."""


_ARM_ARGUMENTS = ["orig_x0", *(f"regs[{number}]" for number in range(1, 6))]
MACHINES = {
    "x86_64": Machine(
        "x86_64",
        "i386",
        "curtask->thread_info.status & 2",  # TS_COMPAT
        "orig_ax",
        ["di", "si", "dx", "r10", "r8", "r9"],
        ["bx", "cx", "dx", "si", "di", "bp"],
        (16384 - 16, 16384),  # With FRED, and without.
    ),
    "aarch64": Machine(
        "arm64",
        "arm",
        "curtask->thread_info.flags & 1 << 22",  # TIF_32BIT
        "syscallno",
        _ARM_ARGUMENTS,
        _ARM_ARGUMENTS,
        (16384, 65536),
    ),
}


class Form(IntEnum):
    NUMBERS = 1
    MESSAGE = 2
    ADDRESS = 3
    PATH = 4
    TWO_PATHS = 5
    OPEN_HOW = 6


class Layout(NamedTuple):
    """The places of the arguments that are kept, if the condition holds."""

    form: Form
    pointers: tuple[int, ...] = ()
    numbers: tuple[int, ...] = ()
    condition: str = "1"


_COPIES_DESCRIPTOR = "(int32)$a1 == 0 || (int32)$a1 == 1030"  # F_DUPFD, F_DUPFD_CLOEXEC
_ODD_LAYOUTS = {
    "openat2": Layout(Form.OPEN_HOW, (1, 2), (0,)),
    "sendmsg": Layout(Form.MESSAGE, (1,)),
    "sendto": Layout(Form.ADDRESS, (4,), (5,), "$a4 && (int32)$a5"),
    **dict.fromkeys(["connect", "bind"], Layout(Form.ADDRESS, (1,), (2,))),
    **dict.fromkeys(["fcntl", "fcntl64"], Layout(Form.NUMBERS, (), (0,), _COPIES_DESCRIPTOR)),
}


@cache
def call_names() -> dict[int, str]:
    machine = MACHINES[platform.machine()]
    compat = numbered_calls(machine.compat_architecture)
    return numbered_calls(machine.architecture) | {number | COMPAT: name for number, name in compat.items()}


def program(only_objects: bool) -> str:
    names = call_names()
    layouts: dict[Layout, list[int]] = {}
    for number, name in names.items():
        if name in DECODED_CALLS:
            layouts.setdefault(_ODD_LAYOUTS.get(name) or _layout(name), []).append(number)
    return jinja2.Template(
        files(__package__).joinpath("probes.bt.jinja").read_text(), undefined=jinja2.StrictUndefined
    ).render(
        {name: value for name, value in globals().items() if name.isupper()}
        | {name: number for number, name in names.items() if number < COMPAT},
        EBADF=errno.EBADF,
        Form=Form,
        zip=zip,
        machine=MACHINES[platform.machine()],
        layouts=layouts,
        forks=[number for number, name in names.items() if LAYOUTS.get(name, ("",))[0] == "fork"],
        exits=[number for number, name in names.items() if name in EXITS],
        only_objects=only_objects,
        our_pid=os.getpid(),
    )


def _layout(call: str) -> Layout:
    kinds = LAYOUTS[call][1].lower()
    pointers = tuple(place for place, kind in enumerate(kinds) if kind == "p")
    numbers = tuple(place for place, kind in enumerate(kinds) if kind in "dfn")
    return Layout((Form.NUMBERS, Form.PATH, Form.TWO_PATHS)[len(pointers)], pointers, numbers)
