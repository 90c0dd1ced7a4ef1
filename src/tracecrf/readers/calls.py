"""One spelling for each call, error and architecture, whatever the format."""

import errno
from functools import cache

import system_calls

from tracecrf.errors import TracecrfError
from tracecrf.escaping import printable

# What audit, sysdig and older straces call the kernel's entries.
CALL_ALIASES = {
    "pread": "pread64",
    "pwrite": "pwrite64",
    "prlimit": "prlimit64",
    "fadvise": "fadvise64",
    "newfstat": "fstat",
    "newstat": "stat",
    "newlstat": "lstat",
    "newuname": "uname",
    "fstatat": "newfstatat",
    "llseek": "_llseek",
    "_exit": "exit",
}
# The tables leave out calls that the kernel has dropped, which old captures still hold.
RETIRED_CALLS = ("_sysctl", "bdflush", "create_module", "get_kernel_syms", "nfsservctl", "query_module")
ERROR_ALIASES = {"EWOULDBLOCK": "EAGAIN", "EDEADLOCK": "EDEADLK", "ENOTSUP": "EOPNOTSUPP"}
KERNEL_ERRORS = {
    512: "ERESTARTSYS",
    513: "ERESTARTNOINTR",
    514: "ERESTARTNOHAND",
    515: "ENOIOCTLCMD",
    516: "ERESTART_RESTARTBLOCK",
    524: "ENOTSUPP",
}
ARCHITECTURE_ALIASES = {
    "aarch64": "arm64",
    "amd64": "x86_64",
    "x64": "x86_64",
    "x86-64": "x86_64",
    "x86": "i386",
    "i486": "i386",
    "i586": "i386",
    "i686": "i386",
    "armeb": "arm",
    "armv7l": "arm",
    "ppc": "powerpc",
    "ppc64": "powerpc64",
    "ppc64le": "powerpc64",
}

TABLES = system_calls.syscalls()
KNOWN_CALLS = frozenset([*TABLES.names(), *CALL_ALIASES, *RETIRED_CALLS])


def architecture_name(name: str) -> str:
    name = ARCHITECTURE_ALIASES.get(name.lower(), name.lower())
    if name not in TABLES.archs():
        choices = ", ".join(sorted(TABLES.archs()))
        raise TracecrfError(f"unknown architecture '{printable(name)}': choose one of {choices}")
    return name


def call_name(word: str, architecture: str | None) -> str:
    """The name of a call; a number stays a number unless the architecture's table has it."""
    if not word.isdecimal():
        return CALL_ALIASES.get(word.lower(), word.lower())
    if architecture not in TABLES.archs():
        return str(int(word))
    return TABLES.load_reverse_arch_table(architecture).get(int(word), str(int(word)))


@cache
def error_name(word: str) -> str:
    """The name of an error, from its name or its number."""
    if word.isdecimal():
        word = KERNEL_ERRORS.get(int(word)) or errno.errorcode.get(int(word), f"E{int(word)}")
    return ERROR_ALIASES.get(word.upper(), word.upper())
