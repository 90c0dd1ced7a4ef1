"""Tracee's JSON, flat or nested: a table with a list of arguments in each row."""

import re
from typing import Any

from tracecrf.readers import objects
from tracecrf.readers.formats.tables.json_records import JsonTable, look_up, named_values, number_at, text_at
from tracecrf.readers.objects import AT_FDCWD, LAYOUTS, NO_DETAIL, UNKNOWN_FOLDER, Caller, Detail, image_name
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.scanning import SECOND

HOOKS = {
    "sched_process_exec": "execve",
    "security_file_open": "openat",
    "security_socket_connect": "connect",
    "security_socket_bind": "bind",
    "security_inode_unlink": "unlinkat",
    "security_inode_rename": "renameat",
    "security_inode_symlink": "symlinkat",
    "security_inode_mknod": "mknodat",
    "security_sb_mount": "mount",
}
"""Tracee's events in the kernel, and the call that each stands for unless it names a variant."""
F_DUPFD = ("0", "1030", "F_DUPFD", "F_DUPFD_CLOEXEC")
NEW_NAMES = ("newpath", "new_path", "linkpath", "to_path", "new_root")
NAMES = (*NEW_NAMES, "pathname", "filename", "file_name", "path", "target")


class Tracee(JsonTable):
    """A call may give two events, which count as its start and its result.

    A hook comes before the call's own event, if that is logged too. `execve` is logged as it starts, and
    again if it fails, or as `sched_process_exec` if not.
    """

    kind = "tracee"
    has_arguments = True
    longest_wait = 2 * SECOND

    def identify(self, event: Any, record: Any) -> tuple[Any, int]:
        if not isinstance(event, str):
            return event, ev.CALLED
        if event not in HOOKS:
            if event.startswith("execve") and not _result(record):
                return event, ev.BEGUN
            return event, ev.RESULT if event in LAYOUTS else ev.CALLED
        during = text_at(record, "syscall", ("workload", "process", "thread", "syscall"))
        verb, own_verb = LAYOUTS.get(during, ("",))[0], LAYOUTS[HOOKS[event]][0]
        if verb == "run" != own_verb:  # The kernel opens the program and its loader.
            return event, ev.CALLED
        is_variant = verb == own_verb or (during, own_verb) == ("creat", "open")
        return during if is_variant else HOOKS[event], ev.RESULT if own_verb == "run" else ev.BEGUN

    def describe(self, call: str, record: Any) -> Detail:
        if call not in LAYOUTS and call != "close":
            return Detail(caller=_caller(record))
        is_hook = text_at(record, "eventName", "name") in HOOKS
        detail = _read_arguments(call, named_values(record.get("args", record.get("data"))), is_hook)
        return detail.within(_caller(record), "", -1 if is_hook else _result(record))


def _result(record: Any) -> int:
    return number_at(record, "returnValue", ("data", "returnValue")) or 0


def _caller(record: Any) -> Caller:
    if "workload" in record:
        process = look_up(record, ("workload", "process"))
        ancestors = look_up(process, ("ancestors",))
        return Caller(
            text_at(process, ("executable", "path"), ("thread", "name")),
            text_at(process, ("real_user", "id")),
            number_at(ancestors[0], "host_pid") if isinstance(ancestors, list) and ancestors else None,
            number_at(process, "host_pid"),
            _workload(look_up(record, ("workload", "container"))),
        )
    return Caller(
        text_at(record.get("executable"), "path") or text_at(record, "processName"),
        text_at(record, "userId"),
        number_at(record, "hostParentProcessId") or None,
        number_at(record, "hostProcessId") or None,
        _workload(record.get("container")) or image_name(text_at(record, "containerImage", "containerId")),
    )


def _workload(container: Any) -> str:
    return image_name(text_at(container, ("image", "name"), "image", "name", "id"))


def _read_arguments(call: str, values: dict[str, Any], is_hook: bool) -> Detail:
    folder = number_at(values, "newdirfd", "to_dfd", "dirfd", "dfd", "oldfd", "fd")
    if call == "close":
        return Detail(call, folder=folder)
    verb, layout = LAYOUTS[call]
    text = text_at(values, "flags", ("how", "flags"))
    flags = int(text) if text.isdecimal() and len(text) < 20 else text or None
    if verb == "unshare":
        return objects.clone_detail(verb, flags)
    if verb in ("connect", "bind"):
        return _read_address(call, values)
    if verb in ("fork", "user") or (call.startswith("fcntl") and text_at(values, "cmd") not in F_DUPFD):
        return NO_DETAIL
    name, real_name = text_at(values, *NAMES) if layout != "d" else "", ""
    if is_hook:  # It has the file that was reached, and may have the path as it was given.
        name, real_name, folder = text_at(values, "cmdpath", "syscall_pathname") or name, name, UNKNOWN_FOLDER
    old_name = text_at(values, "oldpath", "old_path", "target") if "P" in layout else ""
    folders = [AT_FDCWD if number is None else number for number in (folder, number_at(values, "olddirfd"))]
    return objects.path_detail(call, name, folders[0], old_name, folders[1], flags, real_name)


def _read_address(call: str, values: dict[str, Any]) -> Detail:
    keys = "addr", "dest_addr", "remote_addr", "local_addr"
    address = next((values[key] for key in keys if isinstance(values.get(key), dict)), None)
    if address is None:  # Tracee does not look into messages, and most go to a connected peer.
        return NO_DETAIL if call.startswith("send") else objects.path_detail(call)
    if path := text_at(address, "sun_path"):
        return objects.unix_detail(call, re.sub(rb"^@", b"\0", path.encode(errors="backslashreplace")))
    port = number_at(address, "sin_port", "sin6_port") or 0
    return objects.inet_detail(call, text_at(address, "sin_addr", "sin6_addr"), port)
