"""Which calls are traced under `--only-objects`, and which of strace's lines are then left."""

import re

from tracecrf.readers.objects import OBJECT_CALLS

RING_ENTER = "io_uring_enter"
DECODED_CALLS = OBJECT_CALLS - {"getcwd", "io_uring_setup", RING_ENTER}
"""The calls whose arguments we ask a tracer for. A note tells each process's first folder."""
_PRIVILEGED = (
    "ptrace kill process_vm_readv process_vm_writev pidfd_getfd bpf perf_event_open userfaultfd memfd_create "
    "init_module finit_module delete_module kexec_load kexec_file_load reboot iopl ioperm setns unshare "
    "fsopen capset setgid setregid setresgid setfsuid personality keyctl add_key listen io_uring_setup "
    "io_uring_enter mmap mprotect pkey_mprotect"
)
SELECTED_CALLS = DECODED_CALLS | set(_PRIVILEGED.split())
"""With the calls that name nothing, but that a service seldom makes and an intruder needs."""
_LATER = "sendmmsg open_by_handle_at fchmod fchown fchown32 fsetxattr fremovexattr"
FORMAT_3_CALLS = DECODED_CALLS - set(_PRIVILEGED.split()) - set(_LATER.split())
"""Those that were selected for detectors of format 3, which would take any other for an intrusion."""
ONLY_OBJECTS = "only calls with objects"

_CALL = re.compile(rb"(\d+) +(?:[\d.:]+ )?(?:<\.\.\. (\w+) resumed>|(\w+)\()")
_EXECUTABLE = rb"\(\w+, \w+, 0x[0-9a-f]*[4-7c-f]\b"
_MARKS = {
    **dict.fromkeys([b"fcntl", b"fcntl64"], rb"F_DUPFD"),
    **dict.fromkeys([b"sendto", b"sendmsg", b"sendmmsg"], rb"\{sa_family="),
    **dict.fromkeys([b"mprotect", b"pkey_mprotect"], _EXECUTABLE),
    b"mmap": _EXECUTABLE + rb", 0x[0-9a-f]*[2367abef][0-9a-f],",
}
"""These count only if they copy a descriptor, name a peer, or make memory executable that is no file's."""


def selection_for(only_objects: bool, first_format: int) -> frozenset[str] | None:
    """The calls that a detector was trained on, if not all."""
    if not only_objects:
        return None
    return FORMAT_3_CALLS if first_format <= 3 else SELECTED_CALLS


class Selection:
    """Leaves out what the kernel's probes would. Takes whole lines of `strace -f -o`."""

    def __init__(self, calls: frozenset[str] = SELECTED_CALLS) -> None:
        self._calls = calls
        self._unfinished: set[bytes] = set()
        """The threads whose present call is kept."""

    def __call__(self, text: bytes) -> bytes:
        return b"".join(line for line in text.splitlines(keepends=True) if self._keeps(line))

    def _keeps(self, line: bytes) -> bool:
        if not (match := _CALL.match(line)):
            return True
        thread, resumed, call = match.groups()
        if resumed:  # Another thread's execve returns in the leader.
            is_kept = thread in self._unfinished or resumed.startswith(b"execve")
            self._unfinished.discard(thread)
            return is_kept
        is_kept = call.decode() in self._calls and bool(re.search(_MARKS.get(call, b""), line))
        if is_kept and line.endswith(b"<unfinished ...>\n"):
            self._unfinished.add(thread)
        return is_kept
