"""What is known of a thread at one point of a log, and what its children inherit."""

import posixpath
from dataclasses import dataclass, field, replace

from tracecrf.readers.objects import AT_FDCWD, BESIDE, Detail, Who, join
from tracecrf.traces import NO_OBJECT, Object, Process

MAX_ANCESTORS = 8


@dataclass(slots=True)
class Task:
    """A thread. Those that share a working directory or descriptors share the list or dictionary."""

    process: Process
    cwd: list[str] = field(default_factory=lambda: [""])
    files: dict[int, str] = field(default_factory=dict)
    leader: int | None = None
    """The main thread, if that is another."""
    begun: tuple[int, Detail, Object, Process] | None = field(default=None, compare=False)
    """The call that has not returned, its detail and object, and the process before it."""
    who: Who | None = None
    """What the log last said of it."""
    idle: Detail | None = None
    """A detail that says only that."""

    def child(self, pid: str, own_id: int, shares: str) -> "Task":
        parent = self.process if self.leader is None else self.process.parent or self.process
        own, parent = self.process, _cut(parent, MAX_ANCESTORS)
        return Task(
            Process(pid, own.program, own.user, parent, own.workload, "thread" in shares),
            self.cwd if "fs" in shares else self.cwd.copy(),
            self.files if "files" in shares else self.files.copy(),
            (own_id if self.leader is None else self.leader) if "thread" in shares else None,
        )

    def path(self, name: str, folder: int | str) -> str:
        if isinstance(folder, int):
            folder = self.cwd[0] if folder == AT_FDCWD else self.files.get(folder, "")
        return join(folder, name) if name else folder

    def name(self, detail: Detail) -> Object:
        if detail.verb in ("", "fork", "user"):
            return NO_OBJECT
        name = self.path(detail.name, detail.folder)
        old_folder = posixpath.dirname(name) if detail.old_folder == BESIDE else detail.old_folder
        return Object(detail.verb, name, detail.old_name and self.path(detail.old_name, old_folder))

    def copy(self) -> "Task":
        return replace(self, cwd=self.cwd.copy(), files=self.files.copy())


@dataclass
class Family:
    """What the files of `strace -ff` hand down: one holds a fork, and another the child's calls."""

    tasks: dict[str, Task]
    """Shared by the files: each child at its birth, by PID, and each thread once it has run a program."""
    pid: str
    """Of this file."""
    taken: dict[str, Task | None] = field(default_factory=dict)

    def take(self, key: str) -> Task | None:
        task = self.taken[key] = self.tasks.get(key)
        return task and task.copy()

    @property
    def is_current(self) -> bool:
        return all(self.tasks.get(key) == task for key, task in self.taken.items())


def _cut(process: Process, depth: int) -> Process:
    if process.parent is None:
        return process
    parent = _cut(process.parent, depth - 1) if depth > 1 else None
    return process if parent is process.parent else replace(process, parent=parent)
