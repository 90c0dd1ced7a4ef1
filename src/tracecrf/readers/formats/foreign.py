"""Files that we can name but do not read, and what to do about each."""

import re

from tracecrf.readers.formats.tables.lookalikes import FALCO, SUMMARY, USE_STRACE
from tracecrf.readers.formats.tables.meanings import LIBRARY_CALL
from tracecrf.readers.pipeline.parser import Unrecognised

BINARY_CAPTURES = {
    (b"\x0a\x0d\x0d\x0a",): "a binary sysdig or pcapng capture; for sysdig, run `sysdig -r FILE > FILE.txt`",
    (b"\xd4\xc3\xb2\xa1", b"\xa1\xb2\xc3\xd4", b"\x4d\x3c\xb2\xa1"): (
        f"a packet capture, which holds no system calls; {USE_STRACE}"
    ),
    (b"PERFILE2",): "a binary perf capture; run `perf trace -i FILE -o FILE.txt`",
    (b"\x17\x08\x44t", b"\xc1\x1f\xfc\xc1"): f"a binary ftrace or LTTng capture; {USE_STRACE}",
    (b"LPKSHHRH",): "a binary systemd journal; run `journalctl --file FILE _TRANSPORT=audit > FILE.txt`",
    (b"7z\xbc\xaf", b"Rar!\x1a"): "a 7-Zip or RAR archive; unpack it with `7z x FILE`",
    (b"\xd0\xcf\x11\xe0",): "an old or encrypted Office file; save it as xlsx or CSV",
    (b"\x93NUM", b"\x80\x04\x95", b"\x80\x05\x95", b"\x89HDF", b"ARROW1"): (
        "a NumPy, pickle, HDF5 or Feather file; save it as CSV or Parquet"
    ),
    (b"PAR1", b"PK\x03\x04", b"\x1f\x8b", b"\x28\xb5\x2f\xfd"): (
        "a packed file, which cannot be followed as it grows; use `tracecrf scan`"
    ),
}
_BINARY_MAGIC = tuple(magic for magics in BINARY_CAPTURES for magic in magics)

_PREFIX = r"^(?:\[pid +\d+\] +|\d[\d:./]* +){0,3}"
# These tools write lines that would pass for strace's.
LIKE_STRACE = {
    f"{_PREFIX}(?:SYS_\\w+|\\w+@SYS|\\S+->\\w+|{LIBRARY_CALL.pattern})\\(.*(?:\\) += |\\.\\.\\.>$)"
    r"|\) += <void>$": (f"ltrace's log of library calls; {USE_STRACE}"),
    r"\)\s+(?:= -?\d+ \(0x[0-9a-f]+\)|(?:= -?\d+ )?E(?:RR|rr)#\d+(?: [\w' ]+)?)$"
    r"|SYSCALL\(args\)\s+= return$": (
        "a log of truss or dtruss, from a system other than Linux; put its calls in a table"
    ),
}
OTHER_TOOLS = {
    **LIKE_STRACE,
    r"^\[[\d:. -]+\] .*syscall_(?:entry|exit)_\w+: ": "LTTng's text; put its calls and threads in a table",
    r"^.{0,40}\d: +(?:(?:raw_)?syscalls:)?sys_(?:enter|exit)\w*: ": (
        "the text of `perf script` or ftrace; run `perf trace -i perf.data -o FILE` instead"
    ),
    r"^\d\d:\d\d:\d\d\.\d{9}: [A-Z][a-z]+ ": FALCO,
    r"^(?:\S+ +){1,6}[<>] +[a-z_]\w+(?: +\w+=|$)": (
        "sysdig's text in a format of your own (-p); leave -p out, or number the fields, as"
        " --columns time=1,process=3,direction=4,call=5"
    ),
    r"^% time|calls +errors.* syscall$|^syscall +calls\b": SUMMARY,
}
_LIKE_STRACE = re.compile("|".join(LIKE_STRACE).encode())


def refuse_binary(head: bytes) -> None:
    if head.startswith(_BINARY_MAGIC):
        raise Unrecognised(next(why for magics, why in BINARY_CAPTURES.items() if head.startswith(magics)))


def is_like_strace(line: bytes) -> bool:
    return _LIKE_STRACE.search(line) is not None


def name_tool(lines: list[bytes]) -> Unrecognised | None:
    for pattern, advice in OTHER_TOOLS.items():
        if any(re.search(pattern.encode(), line) for line in lines):
            return Unrecognised(advice)
    return None
