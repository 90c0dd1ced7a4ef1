"""Generalises from the paths that a program has used to those that it may use.

The paths form a tree. Each part of a path has several labels, from its own name to a wildcard. Learning keeps
the labels that the data calls for, and a path is familiar if kept labels lead through it from the root.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from tracecrf.programs.keys import key_of

_DEEPEST = 64
_REMEMBERED = 512
_MANY_NAMES = 16
"""So many different names in one folder make any name normal there."""
_MANY_KINDS = 3
_MANY_FOLDERS = 4
"""A kind of file that is read in more than so many folders of a tree may be read in any."""
_SHARED_DEPTH = 1
"""Folders such as /etc and /home hold everybody's files, so no amount of reading opens them up."""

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
_MERGED_USR = re.compile(r"^/usr(?=/(s?bin|lib)\w*/)")
_ANY_DOCUMENT = ".+"
_ANY_NAME, _ANY_KIND, _RANDOM, _ALL_BELOW, _SOME_FILE = "*", ".*", "~", "**", "+"


Uses = Mapping[str, set[int]]
"""For each name, the recordings that have it."""


Known = Callable[[int], bool]
Folders = Mapping[tuple[str, ...], Uses]


class Place(NamedTuple):
    """Where a folder leads to."""

    nodes: list[int]
    trees: list[int]
    """Of the folders above it in all of whose subfolders some kinds may be read."""
    known: Known

    def inside(self, folder: str) -> "Place":
        labels = [label + "/" for label in _labels(folder)] if self.nodes else []
        nodes = self._found(self.nodes, labels)
        trees = self._found(nodes, [_ALL_BELOW]) + ([] if _is_hidden(folder) else self.trees)
        return Place(nodes, trees, self.known)

    def has_files(self) -> bool:
        return self._has(self.nodes, [_SOME_FILE])

    def allows(self, name: str, action: str) -> bool:
        if extension := _extension(name, action):
            if _is_hidden(name):
                return self._has(self.nodes, [extension])
            wider = [_ANY_KIND, _ANY_DOCUMENT] if _DOCUMENT.fullmatch(extension) else [_ANY_KIND]
            return self._has(self.nodes + self.trees, [extension]) or self._has(self.nodes, wider)
        labels = list(_labels(name))
        # It may also be a folder, opened to be listed.
        return self._has(self.nodes, labels + [label + "/" for label in labels if action != "run"])

    def _found(self, nodes: list[int], labels: list[str]) -> list[int]:
        return [key for label in labels for node in nodes if self.known(key := key_of(node, label))]

    def _has(self, nodes: list[int], labels: list[str]) -> bool:
        return any(self.known(key_of(node, label)) for label in labels for node in nodes)


def learn_paths(root: int, action: str, uses: Uses) -> set[int]:
    folders: dict[tuple[str, ...], dict[str, set[int]]] = defaultdict(dict)
    by_text: dict[str, dict[str, set[int]]] = defaultdict(dict)
    for path, use in uses.items():
        folder, name = split(path)
        by_text[folder][name] = use
    for folder, names in by_text.items():
        folders[_parts(folder)].update(names)
    keys: set[int] = set()
    _learn_folder(root, action, folders, 0, keys)
    return keys


def split(path: str) -> tuple[str, str]:
    folder, slash, name = _MERGED_USR.sub("", path).rpartition("/")
    return folder if slash else ".", name


def locator(root: int, known: Known) -> Callable[[str], Place]:
    @lru_cache(_REMEMBERED)
    def place_of(parts: tuple[str, ...]) -> Place:
        return place_of(parts[:-1]).inside(parts[-1]) if parts else Place([root], [], known)

    return lambda folder: place_of(_parts(folder))


def _learn_folder(node: int, action: str, folders: Folders, depth: int, keys: set[int]) -> Counter[str]:
    """Returns in how many of these folders each kind of file is."""
    files: dict[str, set[int]] = defaultdict(set)
    children: dict[str, set[int]] = defaultdict(set)
    for parts, names in folders.items():
        for name, use in names.items():
            (children[parts[depth]] if len(parts) > depth else files[name]).update(use)

    extensions = {name: _extension(name, action) for name in files}
    kinds = set(extensions.values()) - {""}
    plain = {name: use for name, use in files.items() if not extensions[name]}
    labels = kinds | {label for own in _chosen_labels(plain, action).values() for label in own}

    labels |= {_SOME_FILE} if files else set()

    if sum(bool(_DOCUMENT.fullmatch(kind)) for kind in kinds) >= _MANY_KINDS:
        labels.add(_ANY_DOCUMENT)

    below: dict[str, dict[tuple[str, ...], Uses]] = defaultdict(dict)
    chosen = _chosen_labels(children, action)
    for parts, names in folders.items():
        if len(parts) > depth:
            below[chosen[parts[depth]][0]][parts] = names
    spreads = [Counter(kinds)]
    for label, inner in below.items():
        keys.add(child := key_of(node, label + "/"))
        spreads.append(_learn_folder(child, action, inner, depth + 1, keys))
    spread, widest = Counter[str](), Counter[str]()
    for own in spreads:
        spread.update(own)
        widest |= own

    if action == "read" and depth > _SHARED_DEPTH + 1:  # An absolute path's first part is empty.
        if len(kinds) >= _MANY_KINDS:
            labels.add(_ANY_KIND)
        # What is nearly all below one subfolder says nothing of the others.
        if widespread := [k for k, count in spread.items() if count - widest[k] >= _MANY_FOLDERS]:
            tree = key_of(node, _ALL_BELOW)
            keys.update([tree, *(key_of(tree, kind) for kind in widespread)])
    keys.update(key_of(node, label) for label in labels)
    return spread


def _chosen_labels(uses: Uses, action: str) -> dict[str, list[str]]:
    """For each of the names in a folder, the labels to keep. The first holds for the name itself."""
    alike = defaultdict(list)
    chosen = {name: [_numbered(name)] for name in uses}
    for name in uses:
        if (rest := _LONG_NUMBER.sub("", name)) == name or _looks_random(rest, 2):
            alike[_shape(name)].append(name)
    for shape, names in alike.items():
        if _are_hashes(names) or _vary([name for name in names if len(uses[name]) == 1], action):
            chosen |= {name: [shape, _RANDOM][: 1 + _looks_random(name)] for name in names}
    if action != "run" and len({labels[0] for labels in chosen.values()}) >= _MANY_NAMES:
        chosen |= {name: [_ANY_NAME] for name in uses if not _is_hidden(name)}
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
    distinct = len(set(map(_numbered, names)))
    shared = next((at for at, chars in enumerate(zip(*names, strict=True)) if len(set(chars)) > 1), 0)
    return len(names[0]) - shared >= 6 and distinct >= (2 if shared >= 3 else 5)


def _labels(name: str) -> Iterator[str]:
    yield _numbered(name)
    yield _shape(name)
    if _looks_random(name):
        yield _RANDOM
    if not _is_hidden(name):
        yield _ANY_NAME


def _numbered(name: str) -> str:
    return "=" + _NUMBER.sub("/", name)


def _shape(name: str) -> str:
    return "?" + ".".join(str(len(part)) for part in name.split("."))


def _looks_random(name: str, switches: int = 3) -> bool:
    """By how often a word switches between digits, capitals and small letters."""
    return any(len(_SWITCH.findall(word)) >= switches for word in _WORD.findall(name))


def _extension(name: str, action: str) -> str:
    """A file's kind, past the numbers of a version or a rotation. Programs and sockets have none."""
    match = None if action in ("run", "connect", "bind") else _EXTENSION.search(name)
    return "." + match[1].lower() if match else ""


def _is_hidden(name: str) -> bool:
    return name.startswith(".")


def _parts(folder: str) -> tuple[str, ...]:
    return tuple(folder.split("/", _DEEPEST))
