"""What the cells of a table say: calls, errors and labels."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any
from unicodedata import normalize

from tracecrf.readers.calls import KNOWN_CALLS, without_prefix

HIGHEST_CALL = 9999
"""MIPS counts its calls from 4000, 5000 and 6000. Only ARM has a few beyond."""
WORD = re.compile(r"""[^\s,;|"'\[\]()]+""")
CALL_CELL = re.compile(r"""['"]?(-1|\d{1,7}|[A-Za-z_][\w:/]{0,79})['"]?(?:\(.*)?""", re.ASCII | re.DOTALL)
EXIT_EVENT = re.compile(r"(?:(?:tracepoint[:/])?syscalls[:/])?(?:sys|syscall)_exit_(\w+)", re.ASCII)
KERNEL_EVENT = re.compile(
    r"(security|sched|cap|net|cgroup|irq|signal|module|vfs|do|hooked|magic|mem_prot)_\w+|\w+:\w+"
    r"|switch|procexit|procinfo|signaldeliver|page_fault|commit_creds|switch_task_ns|task_rename|socket_dup"
)
MARKER = re.compile(r"[-+=*#_<]{3}|-+$")
LIBRARY_CALL = re.compile(
    r"(m|c|re)alloc|free|(str|mem)n?(len|cmp|cpy|cat|chr|dup|set|move|str|tol)|f?puts|(f|sn?)?printf|getenv"
    r"|setlocale|f(open|close|read|write|flush|gets)|hton[sl]|(bind)?textdomain|__(libc|cxa|errno|ctype)_\w+"
)

NO_LABEL, NORMAL, INTRUSION, ODD = -1, 0, 1, -2
LABELS = {
    **dict.fromkeys(
        ["0", "false", "no", "n", "negative", "none", "normal", "benign", "clean", "safe"], NORMAL
    ),
    **dict.fromkeys(["good", "goodware", "benignware", "legit", "legitimate", "baseline", "ok"], NORMAL),
    **dict.fromkeys(
        ["1", "true", "yes", "y", "positive", "intrusion", "intrusive", "attack", "bad"], INTRUSION
    ),
    **dict.fromkeys(["malicious", "abnormal", "anomaly", "anomalous", "evil"], INTRUSION),
}
NORMAL_NAME = re.compile(
    r"(?:.*[-_ ])?(normal|benign)(?![a-z]).*|no[nt]?[-_ ]?(attack|malicious|malware|intrusion)"
)
UNCLEAR_NAME = re.compile(
    r"un(known|sure|label+ed|clear)|other|tbd|todo|maybe|(train|valid|test|no[nt]?[-_ ]).*|val|."
)
ATTACK_NAME = re.compile(r"[^\W\d_][\w .+()-]{0,63}")
ERROR_CELL = re.compile(r"-?(E[A-Z0-9_]{1,30}|[1-9][0-9]{0,3})", re.ASCII | re.IGNORECASE)
RESULT_CELL = re.compile(r"(?:\w+=)?(?:(0)\b|(?:-(\d{1,4})\b)?[ (]*(E[A-Z][A-Z0-9_]{1,20}\b)?)", re.ASCII)


def words_of(text: str, limit: int = 200) -> list[str]:
    """The first words of a cell or a line."""
    return WORD.findall(text, 0, 24 * limit)[:limit]


@lru_cache(maxsize=4096)
def is_call_name(word: str) -> bool:
    name = without_prefix(word.partition("(")[0])
    return name in KNOWN_CALLS or bool(EXIT_EVENT.fullmatch(word) or re.match(r"(Nt|Zw)[A-Z]", word))


def is_call_number(word: str) -> bool:
    word = word.removesuffix(".0")
    return word == "-1" or (bool(re.fullmatch("[0-9]{1,7}", word)) and int(word) <= HIGHEST_CALL)


def is_call(word: str) -> bool:
    return is_call_number(word) or is_call_name(word)


def is_kernel_event(word: str) -> bool:
    return KERNEL_EVENT.fullmatch(word.lower()) is not None and not is_call_name(word)


def is_marker(word: str) -> bool:
    is_heading = word.isupper() and word.isidentifier() and not is_call(word)
    return bool(MARKER.match(word)) or is_kernel_event(word) or is_heading


def share(items: list[Any], test: Callable[[Any], object] = bool) -> float:
    """The fraction of the items that pass the test."""
    return sum(map(bool, map(test, items))) / len(items) if items else 0


def label_of(text: str) -> int | str:
    """A label, or the name of an attack."""
    text = normalize("NFC", text)
    lowered = text.lower()
    if lowered in LABELS:
        return LABELS[lowered]
    with suppress(ValueError):
        return {0.0: NORMAL, 1.0: INTRUSION}.get(float(lowered.replace(",", ".")), ODD)
    if NORMAL_NAME.fullmatch(lowered):
        return ODD if re.match(r"no[nt]?[-_ ]+(normal|benign)", lowered) else NORMAL
    return text if ATTACK_NAME.fullmatch(text) and not UNCLEAR_NAME.fullmatch(lowered) else ODD


def is_label_word(text: str) -> bool:
    """Whether a cell can hardly be anything but a label."""
    return text.lower() == "malware" or (text.lower() in LABELS and len(text) > 1)
