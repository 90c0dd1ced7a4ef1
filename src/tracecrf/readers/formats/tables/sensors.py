"""The objects and processes in the JSON of sysdig and Tracee."""

from typing import Any

from tracecrf.readers.calls import KNOWN_CALLS
from tracecrf.readers.formats.sysdig.details import read_event
from tracecrf.readers.objects import (
    AT_FDCWD,
    BESIDE,
    LAYOUTS,
    MAX_DETAIL,
    MAX_PATH,
    NO_DETAIL,
    Detail,
    Who,
    inet_detail,
    open_verb,
    path_detail,
    unix_detail,
)


def read_record(sensor: str, call: Any, record: dict[str, Any]) -> Detail:
    if not isinstance(call, str) or call not in KNOWN_CALLS:
        return NO_DETAIL
    if sensor == "tracee":
        return _read_arguments(call, record.get("args", record.get("data"))).within(_caller(record))
    name = _text(record.get("proc.name"))
    who = Who(
        "" if name == "<NA>" else name, _text(record.get("user.name")), None, _number(record.get("proc.pid"))
    )
    if call not in LAYOUTS:
        return Detail(who=who)
    text = f"{call} {record.get('evt.info', record.get('evt.args', ''))}"[:MAX_DETAIL]
    return read_event(text.encode(errors="backslashreplace"), who)


def _caller(record: dict[str, Any]) -> Who:
    if "workload" not in record:
        pids = _number(record.get("hostParentProcessId")), _number(record.get("hostProcessId"))
        program = _value(_object(record.get("executable")).get("path")) or record.get("processName")
        return Who(_text(program), _text(record.get("userId")), *pids)
    process = _object(_object(record["workload"]).get("process"))
    ancestors = process.get("ancestors")
    parent = _object(ancestors[0] if isinstance(ancestors, list) and ancestors else None)
    program = _object(process.get("executable")).get("path") or _object(process.get("thread")).get("name")
    user = _value(_object(process.get("real_user")).get("id"))
    return Who(_text(program), _text(user), _number(parent.get("host_pid")), _number(process.get("host_pid")))


def _read_arguments(call: str, arguments: Any) -> Detail:
    """Tracee lists each as {"name": NAME, TYPE: VALUE}."""
    if call not in LAYOUTS or not isinstance(arguments, list):
        return NO_DETAIL
    verb, layout = LAYOUTS[call]
    values = {
        _text(item.get("name")): value
        for item in map(_object, arguments)
        for key, value in item.items()
        if key not in ("name", "type")
    }

    def first(kind: type, *keys: str) -> Any:
        return next((values[key] for key in keys if isinstance(values.get(key), kind)), None)

    if "a" in layout:
        address = first(dict, "addr", "dest_addr") or {}
        if path := _text(address.get("sun_path")).encode(errors="backslashreplace"):
            return unix_detail(verb, b"\0" + path[1:] if path.startswith(b"@") else path)
        port = _number(address.get("sin_port", address.get("sin6_port"))) or 0
        return inet_detail(verb, _text(address.get("sin_addr", address.get("sin6_addr"))), port)
    folder = first(int, "newdirfd", "dirfd", "dfd", "oldfd", "fd") or AT_FDCWD
    if call == "fchdir":
        return Detail(verb, folder=folder)
    if verb == "open":
        flags = values.get("flags")
        verb = open_verb(_text(flags).encode(errors="replace"), _number(flags) or 0)
    name = _text(first(str, "newpath", "linkpath", "pathname", "filename", "path", "target"))
    old = _text(first(str, "oldpath")), first(int, "olddirfd") or AT_FDCWD
    if call.startswith("symlink"):
        old = _text(first(str, "target")), BESIDE
    return path_detail(verb, name, folder, *old) if "p" in layout else NO_DETAIL


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _value(value: Any) -> Any:
    return value.get("value") if isinstance(value, dict) else value


def _text(value: Any) -> str:
    return str(value)[:MAX_PATH] if isinstance(value, str | int) else ""


def _number(value: Any) -> int | None:
    text = _text(_value(value))
    return int(text) or None if text.isdecimal() and len(text) < 10 else None
