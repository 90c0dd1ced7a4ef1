"""Which argument of a call is its object, and how objects are spelled, whatever the format.

A format only picks the arguments out of its text. The functions here make a `Detail` of them.
"""

import gc
import ipaddress
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from typing import NamedTuple

from tracecrf.traces import ACTIONS, NO_OBJECT, Object

AT_FDCWD = -100
UNKNOWN_FOLDER = -1
BESIDE = -101
"""In place of a descriptor: the target of a symbolic link starts from the folder of the link."""
AF_UNSPEC, AF_UNIX, AF_INET, AF_INET6 = 0, 1, 2, 10
MAX_PATH = 4096
MAX_DETAIL = 1 << 16
"""How much of a call's text is looked at: two paths and their folders, with every byte escaped."""
MEMO_SIZE = 1 << 14
PROC_LINK = re.compile(r"/(?:dev|proc/(self|thread-self|\d+))/(?:fd/(\d{1,9})|(cwd)|root)(/.*)?", re.DOTALL)
"""A path that leads through a process's descriptor, working directory or root."""

_WRITE_NAMES, _WRITE_BITS = re.compile("O_(WRONLY|RDWR|CREAT|TRUNC)", re.IGNORECASE), 0o1103
_CLONE_BITS = {"thread": 0x10000, "fs": 0x200, "files": 0x400, "newns": 0x20000, "newuser": 0x10000000}
_HAS_DATA = re.compile(rb"exec|send|<\.\.\. send|[lf]?setxattr|mount", re.IGNORECASE)

# Each call's verb and its first arguments: a descriptor (d), a path (p), the same of the file that is renamed
# or linked to (D, P), the flags of an open (f) or a clone (s), an address (a), messages with addresses (m),
# a number (n), or one that is passed over (-).
_LAYOUTS = {
    "open pf": "open",
    "open dpf": "openat openat2",
    "open --f": "open_by_handle_at",
    "write p": "creat truncate truncate64 mkdir mknod",
    "write dp": "mkdirat mknodat",
    "write Pp": "link symlink",
    "write Pdp": "symlinkat",
    "write DPdp": "linkat",
    "remove p": "unlink rmdir",
    "remove dp": "unlinkat",
    "rename Pp": "rename",
    "rename DPdp": "renameat renameat2",
    "change p": "chmod chown chown32 lchown lchown32 utime utimes setxattr lsetxattr removexattr "
    "lremovexattr umount umount2 chroot pivot_root swapon swapoff",
    "change d": "fchmod fchown fchown32 fsetxattr fremovexattr",
    "change dp": "fchmodat fchmodat2 fchownat futimesat utimensat utimensat_time64 setxattrat removexattrat "
    "mount_setattr",
    "change -p": "mount",
    "change --dp": "move_mount",
    "run p": "execve",
    "run dp": "execveat",
    "connect -a": "connect",
    "connect ----a": "sendto",
    "connect -a-": "sendmsg",
    "connect -m": "sendmmsg",
    "bind -a": "bind",
    "submit -": "io_uring_setup io_uring_enter",
    "chdir p": "chdir getcwd",
    "chdir d": "fchdir",
    "dup d": "dup dup2 dup3 fcntl fcntl64",
    "user n": "setuid setuid32 setreuid setreuid32 setresuid setresuid32",
    "fork -": "clone clone3 fork vfork",
    "unshare s": "unshare",
}
LAYOUTS = {call: tuple(layout.split()) for layout, calls in _LAYOUTS.items() for call in calls.split()}
OBJECT_CALLS = frozenset(LAYOUTS)
"""The calls that have objects, and those that paths and processes are followed by."""
FORKS = [call for call in LAYOUTS if LAYOUTS[call][0] == "fork"]

Folder = int | str | None
"""What a path starts from: a descriptor, a path, or nothing if the name is complete."""
Flags = int | str | None
"""By number or by name; None if the log does not show them."""
Key = Object | str
"""An object; or just the path of a file that is read, as most objects are. That saves time and memory."""


class Caller(NamedTuple):
    """What a log says of the process that makes a call."""

    program: str = ""
    user: str = ""
    parent: int | None = None
    leader: int | None = None
    """The main thread of its process."""
    workload: str = ""


@dataclass(slots=True, eq=False)
class Detail:
    """What a log says of a call beyond its name. It never holds data, a command line or the environment."""

    verb: str = ""
    """One of ACTIONS; or chdir, dup, close, user, fork, unshare, attach, supersede; or "" for none."""
    name: str = ""
    """A path or an address; "" if it is hidden. For a fork or `unshare`, its flags, as `thread fs files`."""
    folder: Folder = None
    old_name: str = ""
    old_folder: Folder = None
    real_name: str = ""
    cwd: str = ""
    caller: Caller | None = None
    result: int | None = None
    """The call's result, where its event does not hold it."""
    files: dict[int, str] | None = None
    """What the process has open, by descriptor."""

    def within(self, caller: Caller | None, cwd: str = "", result: int | None = None) -> "Detail":
        paths = self.name, self.folder, self.old_name, self.old_folder, self.real_name
        return Detail(self.verb, *paths, cwd, caller, result)

    def simplified(self) -> "Simplified":
        """Just the object, the caller or None, if this says no more. Those are resolved in bulk."""
        if self.old_name or self.real_name or self.cwd or self.result is not None:
            return self
        if not self.verb:
            return self.caller
        is_complete = self.name and self.folder is None and self.verb in ACTIONS and self.verb != "run"
        return key_of(Object(self.verb, self.name)) if is_complete and not self.caller else self

    @staticmethod
    def expanded(short: "Simplified") -> "Detail":
        """Undoes `simplified`."""
        if isinstance(short, Detail):
            return short
        if short is None or isinstance(short, Caller):
            return Detail(caller=short)
        return Detail("read", short) if isinstance(short, str) else Detail(short.action, short.name)


Simplified = Detail | Key | Caller | None
NO_DETAIL = Detail()


@contextmanager
def gc_paused() -> Iterator[None]:
    """While many objects are made, Python's collector would go through all that there is, again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def key_of(found: Object) -> Key:
    return found.name if found.action == "read" and found.name and not found.real_name else found


class ObjectTable(dict[Key, int]):
    """Numbers objects as they are looked up."""

    def __init__(self) -> None:
        super().__init__({NO_OBJECT: 0})

    def __missing__(self, key: Key) -> int:
        return self.setdefault(key, len(self))

    def numbers(self, keys: Iterable[Key]) -> Iterator[int]:
        """Looks many up, with no Python code run for each."""
        return map(self.setdefault, keys, map(len, repeat(self)))

    def objects(self) -> tuple[Object, ...]:
        new = tuple.__new__  # Twice as fast as calling the class.
        return tuple([new(Object, ("read", key, "", "")) if isinstance(key, str) else key for key in self])


class Memo(dict[bytes, Simplified]):
    """Remembers what recent texts meant, unless they may hold data, a command line or the environment."""

    def __init__(self, read: Callable[[bytes], Detail]) -> None:
        self._read = read

    def __missing__(self, text: bytes) -> Simplified:
        detail = self._read(text).simplified()
        if len(text) < 1024 and not _HAS_DATA.match(text):
            if len(self) >= MEMO_SIZE:
                self.clear()
            self[text] = detail
        return detail


def text_of(raw: bytes) -> str:
    return raw[:MAX_PATH].decode(errors="surrogateescape")


def unescape(escapes: re.Pattern[bytes], text: bytes) -> bytes:
    """Undoes these of C's escapes."""
    if b"\\" not in text:
        return text
    return escapes.sub(lambda escape: escape[0].decode("unicode_escape").encode("latin-1"), text)


def join(folder: str, name: str) -> str:
    """Without `.`, `..` and `//`. It stays relative if the folder is "", for unknown."""
    path = posixpath.normpath(f"{folder}/{name}" if folder and not name.startswith("/") else name)
    return path.removeprefix("/")[:MAX_PATH] if path.startswith("//") else path[:MAX_PATH]


@lru_cache(1024)
def image_name(image: str) -> str:
    """A container's image without its tag and digest, so that its next version is the same workload."""
    return re.sub(r"(:[^/@]*)?(@.*)?$", "", image)


def clone_detail(verb: str, flags: Flags) -> Detail:
    bits, names = (flags, "") if isinstance(flags, int) else (0, (flags or "").lower())
    shared = [name for name, bit in _CLONE_BITS.items() if bits & bit or f"_{name}" in names]
    return Detail(verb, " ".join(shared))


def path_detail(
    call: str,
    name: str = "",
    folder: Folder = AT_FDCWD,
    old_name: str = "",
    old_folder: Folder = AT_FDCWD,
    flags: Flags = None,
    real_name: str = "",
) -> Detail:
    """With no name, the call acts on its descriptor itself, or else on something that the log hides."""
    verb = LAYOUTS[call][0]
    if verb == "open" and flags is not None:
        writes = flags & _WRITE_BITS if isinstance(flags, int) else _WRITE_NAMES.search(flags)
        verb = "write" if writes else "read"
    if not name and folder != AT_FDCWD and verb in ("change", "chdir", "dup", "run"):
        has_number = "p" in LAYOUTS[call][1] and isinstance(folder, int)
        name = f"/dev/fd/{folder}" if has_number else "."  # As the kernel names a program that is run so.
    if not name and call == "getcwd":
        return NO_DETAIL
    if name.startswith("/") and not PROC_LINK.match(name := join("", name)):
        folder = None
    if call.startswith("symlink"):
        old_folder = BESIDE
    elif not old_name and old_folder != AT_FDCWD:
        old_name = "."
    return Detail(verb, name, folder, old_name, old_folder, real_name if real_name != name else "")


def inet_detail(call: str, host: str | bytes, port: int) -> Detail:
    """From an address as text, or packed. Resolvers connect to port 0 to find a route, and send nothing."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return NO_DETAIL
    if call == "connect" and not port:
        return NO_DETAIL
    address = getattr(address, "ipv4_mapped", None) or address
    return Detail(LAYOUTS[call][0], f"{address}:{port}" if address.version == 4 else f"[{address}]:{port}")


def unix_detail(call: str, path: bytes) -> Detail:
    """From a `sun_path`, which starts with a zero byte if it is abstract."""
    if not path.strip(b"\0"):
        return NO_DETAIL
    if path.startswith(b"\0"):
        return Detail(LAYOUTS[call][0], "@" + text_of(path[1:].rstrip(b"\0")))
    return path_detail(call, text_of(path.partition(b"\0")[0]))


def packed_detail(call: str, packed: bytes) -> Detail:
    """From a `struct sockaddr`. AF_UNSPEC undoes a connect, but other calls take it for IPv4."""
    family, port = max(packed[:2], default=-1), int.from_bytes(packed[2:4])  # In either byte order.
    if family == AF_INET or (family == AF_UNSPEC and call != "connect"):
        return inet_detail(call, packed[4:8], port)
    if family == AF_INET6:
        return inet_detail(call, packed[8:24], port)
    return unix_detail(call, packed[2:]) if family == AF_UNIX else NO_DETAIL
