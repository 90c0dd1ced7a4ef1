"""Reads the arguments that name a call's object, as strace prints them."""

import re
from contextlib import suppress

from tracecrf.readers import objects
from tracecrf.readers.objects import AT_FDCWD, LAYOUTS, NO_DETAIL, Caller, Detail, Flags, Folder

_STRING = rb'"((?:[^"\\]++|\\.)*+)"'
_SKIPPED = rb'(?:"(?:[^"\\]++|\\.)*+"|<[^"]*?>(?=,)|\{[^{}"]*+(?:"(?:[^"\\]++|\\.)*+")?\}|[^,"])*+'
_ARGUMENTS = {
    "p": rb"(?:" + _STRING + rb"|NULL|(0x\w+))[^,]*",
    "d": rb"(AT_FDCWD|-?\d{1,9}\b)(?: /\*[^*]*\*/)?(?:<([^<>]*))?[^,]*",
    "f": rb"(?:\{flags=|(?=(0x\w{8})))?([\w|]*)",
    "s": rb"([\w|]*)",
    "n": rb"(\d{1,10})",
    "a": rb"(.*)",
    "m": rb"(.*)",
    "-": _SKIPPED,
}
_PATTERNS = {
    call: re.compile(rb", ?".join(_ARGUMENTS[kind] for kind in layout.lower().rstrip("-")), re.IGNORECASE)
    for call, (_, layout) in LAYOUTS.items()
}
_CALL = re.compile(rb"<\.\.\. (\w+) resumed> ?|(\w+)\(\s*", re.IGNORECASE)
_ESCAPES = re.compile(rb'\\(?:[0-3][0-7]{0,2}|[4-7][0-7]?|x[0-9a-fA-F]{2}|[\\"fnrtv])')
_OPENED = re.compile(rb'\) += \d+<((?:\\.|[^<>"\\])*+)(?:<[^"]*)?\Z')
"""Under -y, the path of a new descriptor. The scanner hands it over without its last bracket."""
_CLONE_FLAGS = re.compile(rb"flags=([\w|]*)", re.IGNORECASE)
_INET = re.compile(
    rb'[^",]*, ?sin6?_port=(?:htons\((\d{1,5})\)|' + _STRING + rb').*?(?:addr[=(]|_pton\([^"]*)' + _STRING,
    re.IGNORECASE,
)
_UNIX = re.compile(rb'[^",]*, ?(?:sun_)?path=(@?)' + _STRING, re.IGNORECASE)
_UNSPEC = re.compile(rb'\{[^",]*=(?:AF_UNSPEC|0)\b[^",]*, ?sa_data=' + _STRING, re.IGNORECASE)
_MESSAGE = re.compile(_STRING + rb"|msg_name=(?=\{|0x)|(?:^\[|\}, )(\.\.\.)", re.IGNORECASE)
"""In a list of messages: text to pass over, an address, or the dots that stand for more messages."""
_NOTE = re.compile(rb" (\w+)=(?:" + _STRING + rb"|(\d{1,9}))")


def read_detail(text: bytes) -> Detail:
    """From `call(arguments`, `<... call resumed>arguments` or a note."""
    if text.startswith(b"+++"):
        return _read_note(text)
    if not (head := _CALL.match(text)):
        return NO_DETAIL
    call = (head[1] or head[2]).lower().decode()
    verb, layout = LAYOUTS[call]
    if verb == "fork":
        return objects.clone_detail(verb, _flags(flags[1]) if (flags := _CLONE_FLAGS.search(text)) else None)
    real_name = _path(opened[1]) if verb == "open" and (opened := _OPENED.search(text)) else ""
    if head[1] and call != "getcwd":  # Only these two show their arguments as they return.
        return _read_messages(call, text[head.end() :]) if "m" in layout else Detail(real_name=real_name)
    if match := _PATTERNS[call].match(text, head.end()):
        return _read_arguments(call, match.groups(b""), real_name)
    # Earlier recordings give no arguments of calls on a descriptor.
    is_hidden = layout not in ("d", "n", "s") and not call.startswith("send")
    return objects.path_detail(call) if is_hidden else NO_DETAIL


def _read_arguments(call: str, arguments: tuple[bytes, ...], real_name: str) -> Detail:
    verb, layout = LAYOUTS[call]
    if "a" in layout:
        return _read_address(call, arguments[0].removeprefix(b"{msg_name="))
    if "m" in layout:
        return _read_messages(call, arguments[0])
    if verb == "user":
        return Detail(verb, arguments[0].decode())
    if verb == "unshare":
        return objects.clone_detail(verb, _flags(arguments[0]))
    names, folders = {"p": "", "P": ""}, dict[str, Folder](d=AT_FDCWD, D=AT_FDCWD)
    cwd, flags = "", None
    for kind, first, second in zip(layout.replace("-", ""), arguments[::2], arguments[1::2], strict=True):
        if kind == "f":
            flags = None if first and call == "openat2" else _flags(second)
        elif kind in "dD":
            folders[kind], path = int(first) if first[-1:].isdigit() else AT_FDCWD, _path(second)
            if folders[kind] == AT_FDCWD:
                cwd = path
            elif verb in ("run", "change") and layout == "dp" and not arguments[2]:
                real_name = path
            elif path:
                folders[kind] = path
        elif second:  # A pointer: the tracer could not read the path.
            folders = dict.fromkeys(folders, AT_FDCWD)
        else:
            names[kind] = _text(first)
    detail = objects.path_detail(call, names["p"], folders["d"], names["P"], folders["D"], flags, real_name)
    return detail.within(None, cwd) if cwd else detail


def _bytes(escaped: bytes) -> bytes:
    return objects.unescape(_ESCAPES, escaped)


def _text(escaped: bytes) -> str:
    return objects.text_of(_bytes(escaped))


def _path(escaped: bytes) -> str:
    """What -y shows behind a descriptor, if that is a path. A file from O_TMPFILE goes by its folder."""
    path = _text(escaped).removesuffix(" (deleted)")
    return re.sub(r"/#\d+$", "", path) if path.startswith("/") else ""


def _flags(text: bytes) -> Flags:
    """Under -X raw and -X verbose, flags are a number."""
    if text[:1].isdigit():
        with suppress(ValueError):
            return int(text.partition(b"|")[0], 16 if b"x" in text else 8)
    return text.decode()


def _read_address(call: str, text: bytes) -> Detail:
    if text.startswith(b"0x"):
        return objects.path_detail(call)
    if match := _UNIX.match(text):
        return objects.unix_detail(call, b"\0" * len(match[1]) + _bytes(match[2]))
    if match := _INET.match(text):
        if match[1]:
            return objects.inet_detail(call, _text(match[3]), int(match[1]))
        return objects.inet_detail(call, _bytes(match[3]), int.from_bytes(_bytes(match[2])[:2]))
    match = _UNSPEC.match(text)
    return objects.packed_detail(call, bytes(2) + _bytes(match[1])) if match else NO_DETAIL


def _read_messages(call: str, text: bytes) -> Detail:
    """An object has room for two peers. With more, or with messages left out, the peers are unknown."""
    peers: dict[str, Detail] = {}
    for match in _MESSAGE.finditer(text):
        if match[1] is None:
            peer = _read_address(call, b"0x" if match[2] else text[match.end() : match.end() + 1024])
            peers |= {peer.name: peer} if peer.verb else {}
    if len(peers) > 2 or "" in peers or text.startswith(b"0x") or len(text) > objects.MAX_DETAIL - 32:
        return objects.path_detail(call)
    first, *others = peers.values() or [NO_DETAIL]
    return Detail(first.verb, first.name, first.folder, others[0].name, others[0].folder) if others else first


def _read_note(text: bytes) -> Detail:
    if not text.lower().startswith(b"+++ attached"):
        return Detail("supersede")
    fields = _NOTE.findall(text)
    texts = {key.decode(): _text(string or number) for key, string, number in fields}
    pids = {key: int(number) or None for key, _, number in fields if number}
    program, user, workload, cwd = (texts.get(key, "") for key in ("exe", "user", "workload", "cwd"))
    files = {int(key[2:]): path for key, path in texts.items() if re.fullmatch(r"fd\d{1,9}", key)}
    caller = Caller(program, user, pids.get(b"ppid"), pids.get(b"tgid"), workload)
    return Detail("attach", cwd=cwd, caller=caller, files=files)
