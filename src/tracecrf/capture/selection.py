"""The calls that are left of strace's lines when only those with objects are wanted."""

import re

from tracecrf.readers.objects import OBJECT_CALLS

DECODED_CALLS = OBJECT_CALLS - {"getcwd"}
"""The calls whose arguments we ask a tracer for. A note tells each process's first folder."""
ONLY_OBJECTS = "only calls with objects"

_CALL = re.compile(rb"(\d+) +(?:[\d.:]+ )?(?:<\.\.\. (\w+) resumed>|(\w+)\()")
_MARKS = {b"fcntl": b"F_DUPFD", b"fcntl64": b"F_DUPFD", b"sendto": b"{sa_family=", b"sendmsg": b"msg_name={"}
"""These calls count only if they copy a descriptor, or name a peer."""


class Selection:
    """Leaves out what the kernel's probes would. Takes whole lines of `strace -f -o`."""

    def __init__(self) -> None:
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
        is_kept = call.decode() in DECODED_CALLS and _MARKS.get(call, b"") in line
        if is_kept and line.endswith(b"<unfinished ...>\n"):
            self._unfinished.add(thread)
        return is_kept
