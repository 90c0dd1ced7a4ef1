"""One spelling for each call, error and architecture, whatever the format."""

import errno
import re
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
# The tables leave out the calls that the kernel has dropped or never made. Programs still try them.
_X86_HERITAGE = (
    "86 uselib 112 idle 127 create_module 130 get_kernel_syms 134 bdflush 137 afs_syscall 149 _sysctl"
)
_UNIX_HERITAGE = "17 break 31 stty 32 gtty 35 ftime 44 prof 53 lock 56 mpx 58 ulimit 98 profil"
_S390 = f"{_X86_HERITAGE} 167 query_module 169 nfsservctl 188 getpmsg 189 putpmsg"
_POWERPC = (
    f"{_X86_HERITAGE} {_UNIX_HERITAGE} 166 query_module 168 nfsservctl 187 getpmsg 188 putpmsg 225 tuxcall"
)
RETIRED_CALLS = {
    "x86_64": "134 uselib 156 _sysctl 174 create_module 177 get_kernel_syms 178 query_module 180 nfsservctl "
    "181 getpmsg 182 putpmsg 183 afs_syscall 184 tuxcall 185 security 236 vserver",
    "i386": f"{_S390} {_UNIX_HERITAGE} 273 vserver",
    "arm": "13 time 22 umount 25 stime 27 alarm 30 utime 76 getrlimit 82 select 86 uselib 89 readdir 90 mmap "
    "102 socketcall 113 syscall 117 ipc 134 bdflush 149 _sysctl 169 nfsservctl 313 vserver",
    **dict.fromkeys(["arm64", "riscv32", "riscv64", "loongarch64"], "42 nfsservctl"),
    **dict.fromkeys(["powerpc", "powerpc64"], _POWERPC),
    **dict.fromkeys(["s390", "s390x"], _S390),
}
# How tracepoints, kernel symbols and C headers spell a call.
CALL_PREFIX = re.compile(
    r"(?:(?:tracepoint[:/])?syscalls[:/])?sys_enter_|syscall_entry_|__nr_|(?:__[a-z0-9]+_)?sys_", re.ASCII
)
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
KNOWN_CALLS = frozenset([*TABLES.names(), *CALL_ALIASES, *" ".join(RETIRED_CALLS.values()).split()[1::2]])


def architecture_name(name: str) -> str:
    name = ARCHITECTURE_ALIASES.get(name.lower(), name.lower())
    if name not in TABLES.archs():
        choices = ", ".join(sorted(TABLES.archs()))
        raise TracecrfError(f"unknown architecture '{printable(name)}': choose one of {choices}")
    return name


@cache
def numbered_calls(architecture: str | None) -> dict[int, str]:
    if architecture not in TABLES.archs():
        return {}
    retired = RETIRED_CALLS.get(architecture or "", "").split()
    names = dict(zip(map(int, retired[::2]), retired[1::2], strict=True))
    return names | TABLES.load_reverse_arch_table(architecture)


def without_prefix(word: str) -> str:
    """In lower case, and `read` for `sys_enter_read` and its like."""
    word = word.lower()
    prefix = None if word in KNOWN_CALLS else CALL_PREFIX.match(word)
    if prefix and ("enter" in prefix[0] or word[prefix.end() :] in KNOWN_CALLS):
        return word[prefix.end() :] or word
    return word


def call_name(word: str, architecture: str | None) -> str:
    """The name of a call; a number stays a number unless the architecture's table has it."""
    if word.isdecimal():
        return numbered_calls(architecture).get(int(word), str(int(word)))
    name = without_prefix(word)
    return CALL_ALIASES.get(name, name)


@cache
def error_name(word: str) -> str:
    """The name of an error, from its name or its number."""
    if word.isdecimal():
        word = KERNEL_ERRORS.get(int(word)) or errno.errorcode.get(int(word), f"E{int(word)}")
    return ERROR_ALIASES.get(word.upper(), word.upper())
