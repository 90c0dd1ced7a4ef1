"""Format 3's matcher of objects. Its files hold hashes of the labels that these expressions gave."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache

from tracecrf.rules.keys import failure_key, key_of
from tracecrf.traces import Object

_NUMBER = re.compile(
    r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}|(?<![a-z])(?=[a-f]*\d)[\da-f]{8,}(?![a-z])|\d+", re.IGNORECASE
)
_EXTENSION = re.compile(r"[^.]\.(\d[a-z]|[a-z][a-z\d]{0,4})(?:[-._]\d+)*$", re.IGNORECASE)
_WORD = re.compile(r"[a-zA-Z\d_]{6,}")
_SWITCH = re.compile(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[a-zA-Z])")
_DOCUMENT = re.compile(
    r"\.(jpe?g|png|gif|webp|avif|heic|bmp|tiff?|ico|mp[34]|m4[av]|mov|avi|mkv|webm|og[gv]|wav|flac"
    r"|pdf|docx?|xlsx?|pptx?|od[tsp]|rtf|csv|zip)"
)
_MERGED_USR = re.compile(r"^/usr(?=/(s?bin|lib)\w*/)")
_ADDRESS = re.compile(r"([\d.]+|\[[^]/]*\]):(\d{1,5})")
_ANY_KIND, _ANY_DOCUMENT, _ALL_BELOW, _SOME_FILE = ".*", ".+", "**", "+"


class Matcher:
    """The paths form a tree, whose edges are the labels of names. `known` says if a program has a key."""

    def __init__(self, salt: int, known: Callable[[int], bool]) -> None:
        self._salt, self._known = salt, known
        self._place = lru_cache(512)(self._walk)

    def is_familiar(self, item: Object) -> bool:
        action, name = item.action, item.name
        if action == "rename":
            return self._allows("write", name) and (
                not item.old_name or self._allows("remove", item.old_name)
            )
        if self._allows(action, name):
            return True
        if action == "remove":  # What it writes there, in a folder from which it removes something.
            nodes, _ = self._place(action, _split(name)[0])
            return bool(self._found(nodes, [_SOME_FILE])) and self._allows("write", name)
        # It reads its own folder, what it has written, or a file that it used to look for in vain.
        return action == "read" and (
            name == "." or self._allows("write", name) or self._known(failure_key(self._salt, name))
        )

    def _allows(self, action: str, path: str) -> bool:
        root = [key_of(self._salt, action)]
        if action in ("connect", "bind") and (address := _ADDRESS.fullmatch(path)):
            host, port = address.groups()
            subnet = host.rpartition(":" if host.startswith("[") else ".")[0] + "/"
            ports = [port] if 0 < int(port) < 32768 else [port, "*"]
            return bool(self._found(root, [f"{a} {b}" for a in (host, subnet, "*") for b in ports]))
        folders, name = _split(path)
        nodes, trees = self._place(action, folders)
        if action not in ("run", "connect", "bind") and (match := _EXTENSION.search(name)):
            kind = "." + match[1].lower()
            kinds = [kind, _ANY_DOCUMENT] if _DOCUMENT.fullmatch(kind) else [kind]
            if name.startswith("."):
                found = self._found(nodes, [kind])
            else:
                found = self._found(nodes + trees, kinds) or self._found(nodes, [_ANY_KIND])
        else:  # It may also be a folder, opened to be listed.
            labels = list(_labels(name))
            found = self._found(nodes, labels + [label + "/" for label in labels if action != "run"])
        return bool(
            found or self._found(root, [f"{not path.startswith('/')} {end}" for end in _endings(path)])
        )

    def _walk(self, action: str, folders: tuple[str, ...]) -> tuple[list[int], list[int]]:
        """The nodes of a folder, and those above it in all of whose subfolders some kinds may be read."""
        if not folders:
            return [key_of(self._salt, action)], []
        above, trees = self._place(action, folders[:-1])
        nodes = self._found(above, [label + "/" for label in _labels(folders[-1])])
        return nodes, self._found(nodes, [_ALL_BELOW]) + ([] if folders[-1].startswith(".") else trees)

    def _found(self, nodes: list[int], labels: list[str]) -> list[int]:
        return [key for label in labels for node in nodes if self._known(key := key_of(node, label))]


def _split(path: str) -> tuple[tuple[str, ...], str]:
    folder, slash, name = _MERGED_USR.sub("", path).rpartition("/")
    return tuple((folder if slash else ".").split("/", 64)), name


def _labels(name: str) -> Iterator[str]:
    yield _numbered(name)
    yield "?" + ".".join(str(len(part)) for part in name.split("."))
    if any(len(_SWITCH.findall(word)) >= 3 for word in _WORD.findall(name)):
        yield "~"
    if not name.startswith("."):
        yield "*"


def _numbered(name: str) -> str:
    return "=" + _NUMBER.sub("\0", name)


def _endings(path: str) -> list[str]:
    """The last part or two, by which a relative path matches an absolute one."""
    *above, name = [part for part in path.split("/") if part != ".."] or [""]
    endings = [_numbered(name), *(_numbered(f"{folder}/{name}") for folder in above[-1:])]
    if not path.startswith("/"):
        return endings[-1:]
    return [] if any(folder.startswith(".") for folder in above) else endings
