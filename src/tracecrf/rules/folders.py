"""The paths that a workload has used, as a tree that says when each name first came.

Code is loaded lazily and changes with each upgrade, so a subtree of code is learned as a whole.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import NamedTuple

from tracecrf.rules.patterns import ANY_DEPTH, NUMBERED, extension_of, folded, parts_of

RECURRING = -1

LIBRARY = re.compile(r"(site|dist)-packages|node_modules|vendor|gems|python\d\.\d+|zoneinfo|locale|gconv")
"""Folders that a package manager fills."""
_RELEASES = re.compile(r"releases?|deploy(s|ments)?|versions|builds")
VERSION = re.compile(r"\d\.\d|\d{8}|\d{4}-\d\d-\d\d|(?<![a-z])(?=\d*[a-f])(?=[a-f]*\d)[\da-f]{7,}(?![a-z])")
_LANGUAGES = ".py .pyc, .js .mjs .cjs .node, .jar .class, .php, .rb, .pm, .lua, .beam, .dll, .so".split(", ")  # noqa: SIM905
_CODE = {extension: tuple(language.split()) for language in _LANGUAGES for extension in language.split()}
"""For each extension of code, those of its language."""
_SHARED = ("", "/", "/tmp/", "/var/tmp/", "/dev/shm/", "/etc/")


class Arrival(NamedTuple):
    """When a name first came."""

    recording: int
    period: int
    """Within that recording. `RECURRING` if a later recording has the name too."""

    def joined(self, other: "Arrival") -> "Arrival":
        first = min(self, other)
        return first if self.recording == other.recording else Arrival(first.recording, RECURRING)


class Name(NamedTuple):
    example: str
    """One of the names that differ only in their numbers."""
    arrival: Arrival


@dataclass(eq=False, slots=True)
class Folder:
    """Its files and subfolders are keyed by their label: the part of a pattern that stands for the name."""

    example: str
    arrival: Arrival
    files: dict[str, Name] = field(default_factory=dict)
    folders: dict[str, "Folder"] = field(default_factory=dict)

    @classmethod
    def of(cls, paths: Iterable[Name]) -> "Folder":
        root = cls("", Arrival(0, RECURRING))
        for path, arrival in paths:
            folder, (*above, last) = root, parts_of(path)
            for name, label in zip(above, folder_labels(tuple(above)), strict=True):
                if label not in folder.folders:
                    folder.folders[label] = cls(name, arrival)
                folder = folder.folders[label]
                if folder.arrival != arrival:
                    folder.arrival = folder.arrival.joined(arrival)
            folder.add_file(folded(last), Name(last, arrival))
        return root

    def add_file(self, label: str, name: Name) -> None:
        known = self.files.get(label)
        self.files[label] = Name(known.example, known.arrival.joined(name.arrival)) if known else name

    def absorb(self, other: "Folder") -> "Folder":
        self.arrival = self.arrival.joined(other.arrival)
        for label, name in other.files.items():
            self.add_file(label, name)
        for label, folder in other.folders.items():
            self.folders[label] = self.folders[label].absorb(folder) if label in self.folders else folder
        return self

    def merge(self, labels: Iterable[str], into: str) -> None:
        """Makes one subfolder of several, so that their contents are learned together."""
        members = [
            self.folders.pop(label) for label in dict.fromkeys([*labels, into]) if label in self.folders
        ]
        self.folders[into] = reduce(Folder.absorb, members)

    def walk(self, depth: int = 0) -> Iterator[tuple[int, "Folder"]]:
        yield depth, self
        for folder in self.folders.values():
            yield from folder.walk(depth + 1)


Names = Mapping[str, Name | Folder]


@lru_cache(4096)
def folder_labels(names: tuple[str, ...]) -> list[str]:
    """The parts of a folder's pattern. A release's folder gets a wildcard, so that the next one matches."""
    labels = []
    for parent, name in zip(("", *names), names, strict=False):
        if name.startswith(".") or LIBRARY.fullmatch(name):
            labels.append(folded(name))
        elif _RELEASES.fullmatch(parent):
            labels.append("*")
        else:
            labels.append(NUMBERED if VERSION.search(name) else folded(name))
    return labels


def is_code(path: str) -> bool:
    return extension_of(path.rpartition("/")[2]) in _CODE


def take_code(folder: Folder, written: Collection[str], path: str = "") -> Iterator[str]:
    """Gives patterns for the trees of code that were read, and takes what they cover out of `folder`.

    `written` has the folders below which the workload writes into a subfolder. No tree reaches across those,
    or an upload would pass for code.
    """
    if LIBRARY.fullmatch(folder.example):
        folder.files = {label: name for label, name in folder.files.items() if label.startswith(".")}
        folder.folders = {label: inner for label, inner in folder.folders.items() if label.startswith(".")}
        yield path + ANY_DEPTH
    elif path not in _SHARED:
        languages = _languages([folder, *filter(None, [folder.folders.get("__pycache__")])])
        if path in written:
            yield from (f"{path}*{extension}" for language in languages for extension in language)
        else:
            below = Counter(one for inner in folder.folders.values() for one in _languages(_visible(inner)))
            languages |= {language for language, count in below.items() if count > 1 and path.count("/") > 2}
            yield from (f"{path}{ANY_DEPTH}/*{extension}" for language in languages for extension in language)
            for inner in _visible(folder) if languages else ():
                inner.files = {
                    label: name
                    for label, name in inner.files.items()
                    if label.startswith(".") or _CODE.get(extension_of(name.example)) not in languages
                }
    for label, inner in folder.folders.items():
        yield from take_code(inner, written, f"{path}{label}/")


def _visible(folder: Folder) -> Iterator[Folder]:
    yield folder
    for label, inner in folder.folders.items():
        if not label.startswith("."):
            yield from _visible(inner)


def _languages(folders: Iterable[Folder]) -> set[tuple[str, ...]]:
    extensions = {extension_of(name.example) for folder in folders for name in folder.files.values()}
    return {_CODE[extension] for extension in extensions & _CODE.keys()}
