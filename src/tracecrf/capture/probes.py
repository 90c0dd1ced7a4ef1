"""The bpftrace program, and the records that it prints.

A record starts with a word of 64 bits. That is all there is of most calls:

    0 | thread (22 bits) | call (9) | error (10) | microseconds (22)

Any other record is long:

    1 | thread (22 bits) | slot (8) | the number of further words (11) | microseconds (22)
    call (32) | result (32)
    first number (32) | second number (32)
    the words of a socket address, or of one or two paths
    the real path of the file that was opened, or else of the descriptor that was given: its last name first

An open may be given a slot. A long record with no further words repeats its CPU's last one with that slot.

A line is `CPU MICROSECONDS RECORDS WORDS OFFSET HEX`: part of a CPU's log, which holds so many words, and has
had so many records in all. A path thus reaches us as digits, and no byte of it can pass for anything else.
"""

import errno
import platform
import secrets
from collections.abc import Iterable
from enum import IntEnum
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2

from tracecrf.capture.selection import DECODED_CALLS, RING_ENTER
from tracecrf.readers.calls import numbered_calls
from tracecrf.readers.objects import AT_FDCWD, LAYOUTS

THREAD_SHIFT, SLOT_SHIFT, CALL_SHIFT, ERROR_SHIFT = 41, 33, 32, 22
TIME_MASK = (1 << ERROR_SHIFT) - 1
BARE, COMPAT = 1 << 31, 1 << 30
"""Of a long record's call: its arguments were not read; it is a 32-bit call."""
ENTER, LEAVE, EXEC, EXIT = range((1 << 32) - 4, 1 << 32)
"""In place of a call: a thread is found in a target cgroup, leaves it, starts a program, or ends."""
PENDING = -4096
"""The result of a request to io_uring."""
TOKEN = 2 + secrets.randbits(30)
"""Tells our orders to the probes from those of another tracecrf."""
THREAD, NEXT_CHILD, OUTSIDE = range(1 << 21, (1 << 21) + 3)
"""An order is to trace a thread or the caller's next child, or else it is the number of a workload."""
PATH_MAX, ADDRESS_MAX = 4096, 110
PATH_WORDS, ADDRESS_WORDS, LINE_WORDS, FLUSH_WORDS = PATH_MAX // 8 + 1, 15, 32, 256
LOG_WORDS = FLUSH_WORDS + 2 * PATH_WORDS + LINE_WORDS
"""Linux 6.1 verifies a loop turn by turn, and refuses a probe whose log is much longer."""
FLUSHES, HEARTBEATS = 99, 20
"""In a second."""
EXITS = ("exit", "exit_group")
REAL_PATH_WORDS, MOUNT_OFFSET = 96, 32
"""The steps to a file's root, and the place of `mnt` in `struct mount`."""
SLOTS, HASHED_WORDS = 256, 24
"""Slot 0 is no slot, and an open with a longer path gets none."""
CGROUP_LEVELS, CGROUP_WORDS, HASH_FACTOR = 12, 64, 0x2545F4914F6CDD1D
LAUNCHERS = [
    int.from_bytes(name[:8], "little")
    for name in (b"systemd", b"systemd-executor", b"runc", b"crun", b"memfd:runc", b"memfd:crun")
]
"""These prepare a service from within its cgroup, so they are followed only into the program they start."""
SET_UP_CALLS = ("write", "close", "close_range", "dup2", "dup3", "fcntl", "rt_sigaction", "setsid", "execve")
"""Any other launcher, such as a shell, makes these between entering a cgroup and starting a program."""
_BUSY_CALLS = (
    "close newfstatat statx getdents64 pread64 pwrite64 writev epoll_ctl setsockopt getsockopt getsockname "
    "madvise gettid clock_gettime getrandom sched_yield"
)
"""Frequent calls in which no thread waits for work. If they are not traced, no cgroup is checked."""

RING_FIELDS = {
    "operation": ("uint8", 0),
    "fd": ("uint32", 4),
    "addr2": ("uint64", 8),
    "addr": ("uint64", 16),
    "len": ("uint32", 24),
    "flags": ("uint32", 28),
    "addr_len": ("uint16", 44),
    "addr3": ("uint64", 48),
}
"""Of `struct io_uring_sqe`."""
RING_CALLS = {
    16: ("connect", "fd addr addr2"),
    18: ("openat", "fd addr flags"),
    28: ("openat2", "fd addr addr2"),
    35: ("renameat2", "fd addr len addr2"),
    36: ("unlinkat", "fd addr"),
    37: ("mkdirat", "fd addr"),
    38: ("symlinkat", "addr fd addr2"),
    39: ("linkat", "fd addr len addr2"),
    42: ("setxattr", "addr3"),
    56: ("bind", "fd addr addr2"),
    **dict.fromkeys([9, 48], ("sendmsg", "fd addr")),
    **dict.fromkeys([26, 47], ("sendto", "- - - - addr2 addr_len")),
}
"""By opcode, the call that does the same, and the fields that hold its arguments."""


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
    BARE = 1
    NUMBERS = 2
    MESSAGE = 3
    ADDRESS = 4
    PATH = 5
    TWO_PATHS = 6
    OPEN_HOW = 7


class Layout(NamedTuple):
    """The places of the arguments that are kept, if the condition holds."""

    form: Form
    pointers: tuple[int, ...] = ()
    numbers: tuple[int, ...] = ()
    condition: str = "1"
    file: str = ""
    """The descriptor whose real path is kept."""


_COPIES_DESCRIPTOR = "(int32)$a1 == 0 || (int32)$a1 == 1030"  # F_DUPFD, F_DUPFD_CLOEXEC
_OPENED_OR_FOLDER = "$result >= 0 ? $result : (int64)(int32)$a0"
_ODD_LAYOUTS = {
    "openat2": Layout(Form.OPEN_HOW, (1, 2), (0,), file=_OPENED_OR_FOLDER),
    "mmap": Layout(Form.BARE, condition="$a2 & 4 && $a3 & 0x20"),  # PROT_EXEC, MAP_ANONYMOUS
    **dict.fromkeys(["mprotect", "pkey_mprotect"], Layout(Form.BARE, condition="$a2 & 4")),
    **dict.fromkeys(["sendmsg", "sendmmsg"], Layout(Form.MESSAGE, (1,))),
    "sendto": Layout(Form.ADDRESS, (4,), (5,), "$a4 && (int32)$a5"),
    **dict.fromkeys(["connect", "bind"], Layout(Form.ADDRESS, (1,), (2,))),
    **dict.fromkeys(["fcntl", "fcntl64"], Layout(Form.NUMBERS, (), (0,), _COPIES_DESCRIPTOR)),
}


@cache
def call_names() -> dict[int, str]:
    machine = MACHINES[platform.machine()]
    compat = numbered_calls(machine.compat_architecture)
    return numbered_calls(machine.architecture) | {number | COMPAT: name for number, name in compat.items()}


@cache
def has_ring() -> bool:
    """Whether the kernel has the tracepoint for io_uring's requests, as it does from Linux 6.0."""
    return b"\0trace_event_raw_io_uring_submit_req\0" in Path("/sys/kernel/btf/vmlinux").read_bytes()


def is_nested() -> bool:
    """Whether we are in a PID namespace other than the host's."""
    return Path("/proc/self/ns/pid").stat().st_ino != 0xEFFFFFFC


def path_hash(names: Iterable[bytes]) -> int:
    """Of a cgroup, as the probes compute it: over the words of each name, from its own up to the root."""
    value = 1
    for name in names:
        for word in memoryview(name + bytes(8 - len(name) % 8)).cast("Q"):
            value = (value ^ word) * HASH_FACTOR % 2**64
            value ^= value >> 32
    return value


def program(selected: frozenset[str] | None, cgroup_root: int | None) -> str:
    """Traces the selected calls, or all. Cgroups can be targets only if the id of their root is given."""
    if selected and has_ring():
        selected -= {RING_ENTER}
    in_any_table = {number & COMPAT - 1 for number in _numbers(*selected or ())}
    busy = {number for number in _numbers(*_BUSY_CALLS.split()) if number < COMPAT}
    source = files(__package__).joinpath("probes.bt.jinja").read_text()
    return jinja2.Template(source, undefined=jinja2.StrictUndefined).render(
        {name: value for name, value in globals().items() if name.isupper()}
        | {name: number for number, name in call_names().items() if number < COMPAT},
        EBADF=errno.EBADF,
        AT_FDCWD=AT_FDCWD,
        Form=Form,
        zip=zip,
        numbers=_numbers,
        machine=MACHINES[platform.machine()],
        layouts=_layouts(selected or DECODED_CALLS),
        ring_layouts=_layouts(name for name, _ in RING_CALLS.values()),
        selected=selected,
        selected_in_any_table=in_any_table,
        unchecked=busy - in_any_table,
        cgroup_root=cgroup_root,
        has_ring=has_ring(),
        is_nested=is_nested(),
    )


def _numbers(*calls: str) -> list[int]:
    """The machine's own first, and then those of its 32-bit programs."""
    return [number for number, name in call_names().items() if name in calls]


def _layouts(calls: Iterable[str]) -> dict[Layout, list[int]]:
    layouts: dict[Layout, list[int]] = {}
    for number in _numbers(*calls):
        name = call_names()[number]
        layouts.setdefault(_ODD_LAYOUTS.get(name) or _layout(name), []).append(number)
    return layouts


def _layout(call: str) -> Layout:
    if call not in DECODED_CALLS:
        return Layout(Form.BARE)
    verb, kinds = LAYOUTS[call][0], LAYOUTS[call][1].lower()
    pointers = tuple(place for place, kind in enumerate(kinds) if kind == "p")
    numbers = tuple(place for place, kind in enumerate(kinds) if kind in "dfns")
    file = "(int32)$a0" if kinds.startswith("d") and verb != "dup" else ""
    if verb == "open":
        file = _OPENED_OR_FOLDER if file else "$result"
    return Layout((Form.NUMBERS, Form.PATH, Form.TWO_PATHS)[len(pointers)], pointers, numbers, file=file)
