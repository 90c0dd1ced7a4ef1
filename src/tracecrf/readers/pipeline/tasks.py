"""What is known of a thread at one point of a log, and what its children inherit."""

import posixpath
from dataclasses import dataclass, field, replace

from tracecrf.readers.objects import AT_FDCWD, BESIDE, PROC_LINK, Caller, Detail, Folder, join
from tracecrf.traces import NO_OBJECT, Object, Process

MAX_ANCESTORS = 8


@dataclass(slots=True)
class Descriptors:
    """The path behind each descriptor, or "". Only `own` changes, so copies can share `inherited`."""

    own: dict[int, str] = field(default_factory=dict)
    inherited: dict[int, str] = field(default_factory=dict)

    def get(self, descriptor: int) -> str:
        return self.own.get(descriptor, self.inherited.get(descriptor, ""))

    def copy(self) -> "Descriptors":
        if len(self.own) ** 2 > len(self.inherited):  # Keeps the part that each child copies small.
            self.own, self.inherited = {}, self.inherited | self.own
        return Descriptors(self.own.copy(), self.inherited)


@dataclass(slots=True)
class Task:
    """A thread. Those that share a working directory or descriptors share the list or mapping."""

    process: Process
    cwd: list[str] = field(default_factory=lambda: [""])
    files: Descriptors = field(default_factory=Descriptors)
    leader: int | None = None
    """The main thread, if that is another."""
    begun: tuple[int, Detail, Object, Process] | None = field(default=None, compare=False)
    """The call that has not returned, its detail and object, and the process before it."""
    caller: Caller | None = None
    """What the log last said of it."""

    def child(self, pid: str, own_id: int, shares: str) -> "Task":
        own, parent = self.process, _cut(self.process.leader, MAX_ANCESTORS)
        return Task(
            Process(pid, own.program, own.user, parent, own.workload, "thread" in shares),
            self.cwd if "fs" in shares else self.cwd.copy(),
            self.files if "files" in shares else self.files.copy(),
            (own_id if self.leader is None else self.leader) if "thread" in shares else None,
        )

    def copy(self) -> "Task":
        return replace(self, cwd=self.cwd.copy(), files=self.files.copy())

    def unshare(self, flags: str) -> None:
        if "fs" in flags or "new" in flags:  # A new mount or user namespace implies CLONE_FS.
            self.cwd = self.cwd.copy()
        if "files" in flags:
            self.files = self.files.copy()

    def object_of(self, detail: Detail) -> Object:
        if detail.verb in ("", "close", "fork", "unshare", "user"):
            return NO_OBJECT
        name, old_name = self._path(detail.name, detail.folder), detail.old_name
        if detail.folder is None and not (old_name or detail.real_name):
            return Object(detail.verb, name)
        real_name = detail.real_name or self.behind(name)
        if detail.verb == "change" and not real_name and name == f"/dev/fd/{detail.folder}":
            return NO_OBJECT  # Servers keep touching files that they opened before the log began.
        if real_name and not name.startswith("/"):
            name = real_name
        if old_name:
            folder = posixpath.dirname(name) if detail.old_folder == BESIDE else detail.old_folder
            old_name = self._path(old_name, folder) or "."
            old_name = self.behind(old_name) or old_name
        return Object(detail.verb, name, old_name, real_name if real_name != name else "")

    def behind(self, path: str) -> str:
        """Where a path such as `/proc/self/fd/3` leads; "" if it is no such path, or that is unknown."""
        if not (link := PROC_LINK.fullmatch(path)):
            return ""
        owner, descriptor, cwd, rest = link.groups("")
        if owner.isdecimal() and owner not in (self.process.pid, self.process.leader.pid):
            return ""
        start = self.files.get(int(descriptor)) if descriptor else self.cwd[0] if cwd else "/"
        return join("", start + rest) if start.startswith("/") else ""

    def _path(self, name: str, folder: Folder) -> str:
        if folder is None or not name:
            return name
        if isinstance(folder, str):
            return join(folder, name)
        if folder == AT_FDCWD:
            return join(self.cwd[0], name)
        folder = self.files.get(folder)
        return folder if name == "." else join(folder, name)


@dataclass
class Family:
    """What the files of `strace -ff` hand down: one holds a fork, and another the child's calls."""

    tasks: dict[str, Task]
    """Shared by the files: each child at its birth, by PID, and each thread once it has run a program."""
    pid: str
    """Of this file."""
    taken: dict[str, Task | None] = field(default_factory=dict)
    has_threads: bool = False

    def take(self, key: str) -> Task | None:
        task = self.taken[key] = self.tasks.get(key)
        return task and task.copy()

    def note_fork(self, parent: Task, child: Task) -> None:
        if child.cwd is parent.cwd:
            self.has_threads = True
            if self.take(f"{parent.process.leader.pid} moved"):
                parent.cwd[0] = ""
        self.tasks[child.process.pid] = child.copy()

    def note_chdir(self, task: Task) -> None:
        """The files do not show which calls of other threads came later, so their folder is unknown."""
        if self.has_threads or task.process.is_thread:
            self.tasks[f"{task.process.leader.pid} moved"] = Task(Process(""))
            task.cwd[0] = ""

    @property
    def is_current(self) -> bool:
        return all(self.tasks.get(key) == task for key, task in self.taken.items())


def _cut(process: Process, depth: int) -> Process:
    """With no more than `depth` generations, itself included."""
    if process.parent is None:
        return process
    parent = _cut(process.parent, depth - 1) if depth > 1 else None
    if parent is process.parent:
        return process
    return Process(process.pid, process.program, process.user, parent, process.workload, process.is_thread)
