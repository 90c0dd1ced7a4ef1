"""Which argument of a call is its object, and how objects are spelled, whatever the format."""

import ipaddress
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tracecrf.traces import NO_OBJECT, Object

AT_FDCWD = -100
BESIDE = -101
"""In place of a descriptor: the target of a symbolic link starts from the folder of the link."""
WRITE_FLAGS = 0o1103
"""O_WRONLY, O_RDWR, O_CREAT and O_TRUNC."""
_WRITES = re.compile(rb"O_(WRONLY|RDWR|CREAT|TRUNC|TMPFILE)", re.IGNORECASE)
MAX_PATH = 4096
MAX_DETAIL = 1 << 16
"""How much of a call's text is looked at: two paths and their folders, with every byte escaped."""
MEMO_SIZE = 1 << 14
_HAS_DATA = re.compile(rb"exec|send|l?setxattr|mount", re.IGNORECASE)

# Each call's verb and its first arguments: a folder's descriptor (d), a path (p), the same of a file's old
# name (D, P), flags (f), an address (a), a number (n), or one that is passed over (-).
_LAYOUTS = {
    "open pf": "open",
    "open dpf": "openat openat2",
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
    "change dp": "fchmodat fchmodat2 fchownat futimesat utimensat utimensat_time64 setxattrat removexattrat "
    "mount_setattr",
    "change -p": "mount",
    "change --dp": "move_mount",
    "run p": "execve",
    "run dp": "execveat",
    "connect -a": "connect",
    "connect ----a": "sendto",
    "connect -a-": "sendmsg",
    "bind -a": "bind",
    "submit -": "io_uring_setup io_uring_enter",
    "chdir p": "chdir getcwd",
    "chdir d": "fchdir",
    "dup d": "dup dup2 dup3 fcntl fcntl64",
    "user n": "setuid setuid32 setreuid setreuid32 setresuid setresuid32",
    "fork -": "clone clone3 fork vfork",
}
LAYOUTS = {call: tuple(layout.split()) for layout, calls in _LAYOUTS.items() for call in calls.split()}
OBJECT_CALLS = frozenset(LAYOUTS)
"""The calls that have objects, and those that paths and processes are followed by."""


class Who(NamedTuple):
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
    """One of ACTIONS; or chdir, dup, user, fork, attach, supersede; or "" for none."""
    name: str = ""
    """A path or an address. For a fork, what the child shares: any of `thread fs files`."""
    folder: int | str = AT_FDCWD
    """What a relative path starts from: a descriptor, or a path."""
    old_name: str = ""
    old_folder: int | str = AT_FDCWD
    cwd: str = ""
    who: Who | None = None
    known: Object | None = None
    """The object, if it does not depend on the process."""

    def within(self, who: Who | None, cwd: str = "") -> "Detail":
        return Detail(self.verb, self.name, self.folder, self.old_name, self.old_folder, cwd, who, self.known)


NO_DETAIL = Detail()


class ObjectTable(dict[Object, int]):
    """Numbers objects as they are looked up."""

    def __init__(self) -> None:
        super().__init__({NO_OBJECT: 0})
        self.objects = [NO_OBJECT]

    def __missing__(self, found: Object) -> int:
        self[found] = number = len(self.objects)
        self.objects.append(found)
        return number


class Memo(dict[bytes, Detail]):
    """Remembers what recent texts meant, unless they may hold data, a command line or the environment."""

    def __init__(self, read: Callable[[bytes], Detail]) -> None:
        self._read = read

    def __missing__(self, text: bytes) -> Detail:
        detail = self._read(text)
        if len(text) < 1024 and not _HAS_DATA.match(text):
            if len(self) >= MEMO_SIZE:
                self.clear()
            self[text] = detail
        return detail


def text_of(raw: bytes) -> str:
    return raw[:MAX_PATH].decode(errors="surrogateescape")


def join(folder: str, name: str) -> str:
    """Without `.`, `..` and `//`. It stays relative if the folder is "", for unknown."""
    path = posixpath.normpath(f"{folder}/{name}" if folder and not name.startswith("/") else name)
    return path.removeprefix("/")[:MAX_PATH] if path.startswith("//") else path[:MAX_PATH]


def open_verb(names: bytes, bits: int) -> str:
    """From the flags of `open`, by name or by number."""
    return "write" if _WRITES.search(names) or (bits > 0 and bits & WRITE_FLAGS) else "read"


def unescape(escapes: re.Pattern[bytes], text: bytes) -> bytes:
    """Undoes these of C's escapes."""
    if b"\\" not in text:
        return text
    return escapes.sub(lambda escape: escape[0].decode("unicode_escape").encode("latin-1"), text)


def named_detail(verb: str, name: str) -> Detail:
    return Detail(verb, name, AT_FDCWD, "", AT_FDCWD, "", None, Object(verb, name))


def unknown_detail(verb: str) -> Detail:
    """Of a call whose object the log leaves out, or gives as a bare number."""
    return named_detail(verb, "")


def path_detail(
    verb: str, name: str, folder: int | str = AT_FDCWD, old_name: str = "", old_folder: int | str = AT_FDCWD
) -> Detail:
    if verb == "run" and not name and isinstance(folder, int) and folder >= 0:
        name = f"/dev/fd/{folder}"  # As the kernel names a program that is run by its descriptor.
    if name.startswith("/") and not old_name:
        return named_detail(verb, join("", name))
    return Detail(verb, name, folder, old_name, old_folder) if name else NO_DETAIL


def inet_detail(verb: str, host: str | bytes, port: int) -> Detail:
    """From an address as text, or packed."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return NO_DETAIL
    address = getattr(address, "ipv4_mapped", None) or address
    return named_detail(verb, f"{address}:{port}" if address.version == 4 else f"[{address}]:{port}")


def unix_detail(verb: str, path: bytes) -> Detail:
    """From a `sun_path`, which starts with a zero byte if it is abstract."""
    if path.startswith(b"\0") and path.strip(b"\0"):
        return named_detail(verb, "@" + text_of(path[1:].rstrip(b"\0")))
    return path_detail(verb, text_of(path.partition(b"\0")[0]))
