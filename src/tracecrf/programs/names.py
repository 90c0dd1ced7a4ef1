"""The labels of a file's or folder's name, from the name itself to a wildcard."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

_MANY_NAMES = 16
"""So many different names in one folder make any name normal there."""
_ANY_NAME, _RANDOM = "*", "~"

_LONG_NUMBER = re.compile(
    r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}|(?<![a-z])(?=[a-f]*\d)[\da-f]{8,}(?![a-z])", re.IGNORECASE
)
_NUMBER = re.compile(rf"{_LONG_NUMBER.pattern}|\d+", re.IGNORECASE)
_HEXADECIMAL = re.compile(r"[\da-f]+", re.IGNORECASE)
_EXTENSION = re.compile(r"[^.]\.(\d[a-z]|[a-z][a-z\d]{0,4})(?:[-._]\d+)*$", re.IGNORECASE)
_WORD = re.compile(r"[a-zA-Z\d_]{6,}")
_SWITCH = re.compile(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[a-zA-Z])")
_DOCUMENT = re.compile(
    r"\.(jpe?g|png|gif|webp|avif|heic|bmp|tiff?|ico|mp[34]|m4[av]|mov|avi|mkv|webm|og[gv]|wav|flac"
    r"|pdf|docx?|xlsx?|pptx?|od[tsp]|rtf|csv|zip)"
)
"""Kinds that people upload, and that no server runs."""

Uses = Mapping[str, set[int]]
"""For each name, the recordings that have it."""


def chosen_labels(uses: Uses, action: str) -> dict[str, list[str]]:
    """For each of the names in a folder, the labels to keep. The first holds for the name itself."""
    alike = defaultdict(list)
    chosen = {name: [numbered(name)] for name in uses}
    for name in uses:
        if (rest := _LONG_NUMBER.sub("", name)) == name or _looks_random(rest, 2):
            alike[_shape(name)].append(name)
    for shape, names in alike.items():
        if _are_hashes(names) or _vary([name for name in names if len(uses[name]) == 1], action):
            chosen |= {name: [shape, _RANDOM][: 1 + _looks_random(name)] for name in names}
    if action != "run" and len({labels[0] for labels in chosen.values()}) >= _MANY_NAMES:
        chosen |= {name: [_ANY_NAME] for name in uses if not is_hidden(name)}
    return chosen


def _are_hashes(names: list[str]) -> bool:
    """As a cache names its folders: 3f, a0, 17."""
    joined = "".join(names)
    return (
        len(names) >= 3
        and bool(_HEXADECIMAL.fullmatch(joined))
        and not (joined.isalpha() or joined.isdigit())
    )


def _vary(names: list[str], action: str) -> bool:
    """Whether names of one shape, none of which recurs between recordings, are made up anew each time."""
    if any(map(_looks_random, names)):
        return True
    if action == "run" or not names:
        return False
    if any(_looks_random(name, 2) or (name.startswith("tmp") and len(name) > 8) for name in names):
        return True
    distinct = len(set(map(numbered, names)))
    shared = next((at for at, chars in enumerate(zip(*names, strict=True)) if len(set(chars)) > 1), 0)
    return len(names[0]) - shared >= 6 and distinct >= (2 if shared >= 3 else 5)


def labels_of(name: str) -> Iterator[str]:
    yield numbered(name)
    yield _shape(name)
    if _looks_random(name):
        yield _RANDOM
    if not is_hidden(name):
        yield _ANY_NAME


def numbered(name: str) -> str:
    return "=" + _NUMBER.sub("\0", name)


def _shape(name: str) -> str:
    return "?" + ".".join(str(len(part)) for part in name.split("."))


def _looks_random(name: str, switches: int = 3) -> bool:
    """By how often a word switches between digits, capitals and small letters."""
    return any(len(_SWITCH.findall(word)) >= switches for word in _WORD.findall(name))


def extension_of(name: str, action: str) -> str:
    """A file's kind, past the numbers of a version or a rotation. Programs and sockets have none."""
    match = None if action in ("run", "connect", "bind") else _EXTENSION.search(name)
    return "." + match[1].lower() if match else ""


def is_document(extension: str) -> bool:
    return bool(_DOCUMENT.fullmatch(extension))


def is_hidden(name: str) -> bool:
    return name.startswith(".")
