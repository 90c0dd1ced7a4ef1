"""Reads the arguments that name a call's object, as strace prints them."""

import re
from contextlib import suppress

from tracecrf.readers.objects import (
    AT_FDCWD,
    BESIDE,
    LAYOUTS,
    NO_DETAIL,
    Detail,
    Who,
    inet_detail,
    named_detail,
    open_verb,
    path_detail,
    text_of,
    unescape,
    unix_detail,
    unknown_detail,
)

_STRING = rb'"((?:[^"\\]++|\\.)*+)"'
_SKIPPED = rb'(?:"(?:[^"\\]++|\\.)*+"|<[^"]*?>(?=,)|[^,"])*+'
_PATH = rb"(?:" + _STRING + rb"|NULL)"
_FOLDER = rb"(AT_FDCWD|-?\d{1,9})(?: /\*[^*]*\*/)?(?:<([^<>]*))?[^,]*"
_ARGUMENTS = {
    "p": _PATH,
    "d": _FOLDER,
    "f": rb"(?:\{flags=)?([\w|]*)",
    "n": rb"(\d{1,10})",
    "a": rb"\{(?:msg_name=\{)?sa_family=(.*)",
    "-": _SKIPPED,
}
_PATTERNS = {
    call.encode(): (verb, layout, re.compile(rb", ?".join(_ARGUMENTS[kind] for kind in kinds), re.IGNORECASE))
    for call, (verb, layout) in LAYOUTS.items()
    for kinds in [layout.lower().rstrip("-")]
}
_PLAIN_OPEN = re.compile(rb'openat\(AT_FDCWD, "((?:/[\w-][\w.+-]{0,99}+){1,32}+)", (O_[A-Z_|]*)')
"""The commonest call, with a path that needs no work."""
_CALL = re.compile(rb"(?:<\.\.\. (getcwd|clone) resumed> ?|(\w+)\(\s*)", re.IGNORECASE)
_ESCAPES = re.compile(rb'\\(?:[0-3][0-7]{0,2}|[4-7][0-7]?|x[0-9a-fA-F]{2}|[\\"fnrtv])')
_INET = re.compile(
    rb'[^",]*, ?sin6?_port=(?:htons\((\d{1,5})\)|' + _STRING + rb').*?(?:addr[=(]|_pton\([^"]*)' + _STRING,
    re.IGNORECASE,
)
_UNIX = re.compile(rb'[^",]*, ?(?:sun_)?path=(@?)' + _STRING, re.IGNORECASE)
_NOTE = re.compile(rb" (\w+)=(?:" + _STRING + rb"|(\d{1,9}))")
_SHARES = {"thread": 0x10000, "fs": 0x200, "files": 0x400}


def read_detail(text: bytes) -> Detail:
    """From `call(arguments`, `<... call resumed>arguments` or a note."""
    if plain := _PLAIN_OPEN.match(text):
        return named_detail(open_verb(plain[2], 0), plain[1].decode())
    if text.startswith(b"+++"):
        return _read_note(text)
    if not (call := _CALL.match(text)):
        return NO_DETAIL
    verb, layout, pattern = _PATTERNS[(call[1] or call[2]).lower()]
    if verb == "fork":
        return Detail(verb, _shares(text))
    if verb == "submit":
        return unknown_detail(verb)
    if not (match := pattern.match(text, call.end())):
        is_hidden = "p" in layout and verb != "chdir" and b" ...>" not in text
        return unknown_detail(verb) if is_hidden else NO_DETAIL
    if "a" in layout:
        return _read_address(verb, match[1])
    if verb == "user":
        return Detail(verb, match[1].decode())
    groups, cwd = iter(match.groups(b"")), ""
    names, folders = {"p": "", "P": ""}, dict[str, int | str](d=AT_FDCWD, D=AT_FDCWD)
    if call[0].lower().startswith(b"symlink"):
        folders["D"] = BESIDE
    for kind in layout:
        if kind in "pP":
            names[kind] = _text(next(groups))
        elif kind in "dD":
            number, path = next(groups), _text(next(groups)).removesuffix(" (deleted)")
            folders[kind] = int(number) if number[-1:].isdigit() else AT_FDCWD
            if path.startswith("/") and folders[kind] == AT_FDCWD:
                cwd = path
            elif path.startswith("/") and (verb != "run" or match[3]):
                folders[kind] = path
        elif kind == "f":
            flags = next(groups)
            verb = open_verb(flags, _number(flags))
    if layout == "d":
        return Detail(verb, folder=folders["d"], cwd=cwd)
    detail = path_detail(verb, names["p"], folders["d"], names["P"], folders["D"])
    return detail.within(None, cwd) if cwd else detail


def _bytes(escaped: bytes) -> bytes:
    return unescape(_ESCAPES, escaped)


def _text(escaped: bytes) -> str:
    return text_of(_bytes(escaped))


def _number(flags: bytes) -> int:
    """Under -X raw and -X verbose, flags are a number."""
    if flags[:1].isdigit():
        with suppress(ValueError):
            return int(flags.partition(b"|")[0], 16 if b"x" in flags else 8)
    return 0


def _shares(text: bytes) -> str:
    flags = (text.lower().partition(b"flags=")[2].replace(b",", b" ").replace(b")", b" ").split() or [b""])[0]
    return " ".join(
        name for name, bit in _SHARES.items() if f"clone_{name}".encode() in flags or _number(flags) & bit
    )


def _read_address(verb: str, text: bytes) -> Detail:
    if match := _UNIX.match(text):
        return unix_detail(verb, b"\0" * len(match[1]) + _bytes(match[2]))
    if match := _INET.match(text):
        if match[1]:
            return inet_detail(verb, _text(match[3]), int(match[1]))
        return inet_detail(verb, _bytes(match[3]), int.from_bytes(_bytes(match[2])[:2]))
    return NO_DETAIL


def _read_note(text: bytes) -> Detail:
    if not text.lower().startswith(b"+++ attached"):
        return Detail("supersede")
    fields = _NOTE.findall(text)
    texts = {key: _text(string or number) for key, string, number in fields}
    pids = {key: int(number) or None for key, _, number in fields if number}
    program, user, workload = (texts.get(key, "") for key in (b"exe", b"user", b"workload"))
    who = Who(program, user, pids.get(b"ppid"), pids.get(b"tgid"), workload)
    return Detail("attach", cwd=texts.get(b"cwd", ""), who=who)
