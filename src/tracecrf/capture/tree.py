"""What /proc says of a running process tree."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from tracecrf.capture import syntax
from tracecrf.capture.probes import PATH_MAX
from tracecrf.errors import TracecrfError

_PF_EXITING, _AT_EXECFN = 0x4, 31


def status(thread: int) -> dict[str, str]:
    """Empty if the thread has gone."""
    with suppress(FileNotFoundError, ProcessLookupError):
        lines = Path(f"/proc/{thread}/status").read_text(errors="replace").split("\n")
        return {name: value for name, _, value in (line.partition(":\t") for line in lines)}
    return {}


def is_running(thread: int) -> bool:
    return bool(fields := _stat(thread)) and not int(fields[6]) & _PF_EXITING


def leader(thread: int) -> int:
    if not (pid := int(status(thread).get("Tgid", 0))) or not threads(pid):
        raise TracecrfError(f"there is no process {thread} to trace")
    return pid


def is_alive(pid: int) -> bool:
    return any(map(is_running, _numbers(f"/proc/{pid}/task")))


def threads(*roots: int) -> list[int]:
    """Of the processes and their descendants, parents first. We and our tracers are left out."""
    children = defaultdict(list)
    for pid in _numbers("/proc"):
        if fields := _stat(pid):
            children[int(fields[1])].append(pid)
    found, waiting = [], list(roots)
    while waiting:
        if (pid := waiting.pop()) != os.getpid():
            found += sorted(filter(is_running, _numbers(f"/proc/{pid}/task")), key=lambda tid: tid != pid)
            waiting += children.pop(pid, [])
    return list(dict.fromkeys(found))


def attached(thread: int) -> bytes:
    """The note that stands for all that the thread did before we came; nothing, if it has gone."""
    if not (fields := status(thread)):
        return b""
    cwd = program = b""
    with suppress(OSError):
        cwd = _link(thread, "cwd")
        program = _link(thread, "exe")
        program = _as_started(int(fields["Tgid"]), program, cwd)
    family = int(fields["PPid"]), int(fields["Tgid"])
    return syntax.note(thread, syntax.attached(program, cwd, int(fields["Uid"].split()[0]), family))


def launched() -> str:
    """The text of that note for a command, which starts with our folder and user."""
    return syntax.attached(b"", _link(os.getpid(), "cwd"), os.getuid())


def _as_started(pid: int, program: bytes, cwd: bytes) -> bytes:
    """The path that execve was given, which may be a link to `program`, or a script for it.

    It lies in the process's own memory, so it is believed only if it leads there or has the process's name.
    """
    process = Path(f"/proc/{pid}")
    vector = memoryview((process / "auxv").read_bytes()).cast("L")
    with (process / "mem").open("rb", buffering=0) as memory:
        memory.seek(dict(zip(vector[::2], vector[1::2], strict=False)).get(_AT_EXECFN, 0))
        given = memory.read(PATH_MAX).partition(b"\0")[0]
    path, name = Path(os.fsdecode(cwd), os.fsdecode(given)), given.rpartition(b"/")[2]
    if not given.startswith(b"/") and program.endswith(b"/" + name):  # The process may have left that folder.
        return program
    is_named = name[:15] + b"\n" == (process / "comm").read_bytes()
    return bytes(path) if is_named or Path(f"{process}/root{path}").samefile(process / "exe") else program


def _link(thread: int, name: str) -> bytes:
    return bytes(Path(f"/proc/{thread}/{name}").readlink()).removesuffix(b" (deleted)")


def _stat(thread: int) -> list[bytes]:
    """The fields after the name."""
    with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        return Path(f"/proc/{thread}/task/{thread}/stat").read_bytes().rpartition(b") ")[2].split()
    return []


def _numbers(folder: str) -> list[int]:
    with suppress(FileNotFoundError, ProcessLookupError):
        return [int(path.name) for path in Path(folder).iterdir() if path.name.isdecimal()]
    return []
