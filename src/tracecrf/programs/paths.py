"""Generalises from the paths that a program has used to those that it may use.

The paths form a tree, whose edges are the labels of names. A path is familiar if edges lead through it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import NamedTuple

from tracecrf.programs.keys import key_of
from tracecrf.programs.names import (
    Uses,
    chosen_labels,
    extension_of,
    is_document,
    is_hidden,
    labels_of,
    numbered,
)

_DEEPEST = 64
_MOST_ENDINGS = 4096
_REMEMBERED = 512
_MANY_KINDS = 3
_MANY_FOLDERS = 4
"""A kind of file that is read in more than so many folders of a tree may be read in any."""
_SHARED_DEPTH = 1
"""Folders such as /etc and /home hold everybody's files, so no amount of reading opens them up."""

_MERGED_USR = re.compile(r"^/usr(?=/(s?bin|lib)\w*/)")
_ANY_KIND, _ANY_DOCUMENT, _ALL_BELOW, _SOME_FILE = ".*", ".+", "**", "+"


Known = Callable[[int], bool]
Folders = Mapping[tuple[str, ...], Uses]


class Place(NamedTuple):
    """Where a folder leads to."""

    nodes: list[int]
    trees: list[int]
    """Of the folders above it in all of whose subfolders some kinds may be read."""
    known: Known

    def inside(self, folder: str) -> "Place":
        labels = [label + "/" for label in labels_of(folder)] if self.nodes else []
        nodes = self._found(self.nodes, labels)
        trees = self._found(nodes, [_ALL_BELOW]) + ([] if is_hidden(folder) else self.trees)
        return Place(nodes, trees, self.known)

    def has_files(self) -> bool:
        return self._has(self.nodes, [_SOME_FILE])

    def allows(self, name: str, action: str) -> bool:
        if extension := extension_of(name, action):
            if is_hidden(name):
                return self._has(self.nodes, [extension])
            return self._has(self.nodes + self.trees, _kinds([extension])) or self._has(
                self.nodes, [_ANY_KIND]
            )
        labels = list(labels_of(name))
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
    endings = {(path.startswith("/"), ending) for path in uses for ending in _endings(path)}
    if len(endings) <= _MOST_ENDINGS:
        keys.update(key_of(root, f"{is_absolute} {ending}") for is_absolute, ending in endings)
    return keys


def ends_alike(root: int, path: str, known: Known) -> bool:
    """Whether a relative path may be a known absolute one, or the reverse. Not every log knows the folder."""
    return any(known(key_of(root, f"{not path.startswith('/')} {ending}")) for ending in _endings(path))


def _endings(path: str) -> list[str]:
    """The last part or two. A relative path has only the longer."""
    *above, name = [part for part in path.split("/") if part != ".."] or [""]
    endings = [numbered(name), *(numbered(f"{folder}/{name}") for folder in above[-1:])]
    if not path.startswith("/"):
        return endings[-1:]
    return [] if any(map(is_hidden, above)) else endings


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

    extensions = {name: extension_of(name, action) for name in files}
    kinds = set(extensions.values()) - {""}
    plain = {name: use for name, use in files.items() if not extensions[name]}
    labels = kinds | {label for own in chosen_labels(plain, action).values() for label in own}
    labels |= {_SOME_FILE} if files else set()
    if sum(map(is_document, kinds)) >= _MANY_KINDS:
        labels.add(_ANY_DOCUMENT)

    below: dict[str, dict[tuple[str, ...], Uses]] = defaultdict(dict)
    chosen = chosen_labels(children, action)
    for parts, names in folders.items():
        if len(parts) > depth:
            below[chosen[parts[depth]][0]][parts] = names
    spreads = [Counter(_kinds(kinds))]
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


def _kinds(extensions: Collection[str]) -> list[str]:
    return [*extensions, _ANY_DOCUMENT] if any(map(is_document, extensions)) else [*extensions]


def _parts(folder: str) -> tuple[str, ...]:
    return tuple(folder.split("/", _DEEPEST))
