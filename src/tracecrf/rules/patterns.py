r"""The grammar of patterns, and how names are matched against them. Saved detectors rely on all of it.

Each part of a path is one of these:

    app.json        itself; a backslash makes any of \ * ? # { an ordinary character
    page-#.html     `#` is a number, a version, a hash or a UUID
    log-*.gz        one `*` is any text. The ending also matches before a rotation's number: log-a.gz.1
    tmp??????       each `?` is one character other than a dot
    *#*, *#*.css    any name with a digit in it, and any such of one kind
    *.{document}    any picture, sound, video or document that no server runs
    **              any number of folders

A part that begins with a wildcard matches no hidden name. An address is `10.0.0.5:443`, `10.0.0.*:443`,
`*:443`, `10.0.0.5:*` or `10.0.0.5:{ephemeral}`.

A private profile has `{hash}` for each part that holds a name. A name is then still found in a few look-ups.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache

from tracecrf.escaping import printable
from tracecrf.rules.keys import key_of

ANY_DEPTH, NUMBERED, DOCUMENT, EPHEMERAL = "**", "*#*", "*.{document}", "{ephemeral}"
DOCUMENTS = frozenset(
    """.jpg .jpeg .png .gif .webp .avif .heic .bmp .tif .tiff .ico .svg .mp3 .mp4 .m4a .m4v .mov .avi .mkv
    .webm .txt .ogg .ogv .wav .flac .pdf .doc .docx .xls .xlsx .ppt .pptx .odt .ods .odp
    .rtf .csv .zip""".split()  # noqa: SIM905
)
_FIRST_EPHEMERAL = 32768
_DEEPEST = 64
_CACHED = 4096

_SPECIAL = re.compile(r"[\\*?#{]")
_ALIASES = re.compile(r"/(?:s?bin|lib(?:32|64)?)/|/var/run/")
_ONE_NUMBER = (
    r"[\da-fA-F]{8}(?:-[\da-fA-F]{4}){3}-[\da-fA-F]{12}"
    r"|(?<![a-zA-Z])(?=[a-fA-F]*\d)[\da-fA-F]{7,}(?![a-zA-Z])|\d+"
)
_NUMBER = re.compile(
    rf"(?=\d|[a-fA-F][\da-fA-F]{{6}})(?:{_ONE_NUMBER})(?:[-._:T](?:{_ONE_NUMBER}))*", re.ASCII
)
_EXTENSION = re.compile(
    r"(\.(?<=[^.]\.)(?:\d[a-z]|[a-z][a-z\d]{0,4}))(?:[-._]\d+)*$", re.IGNORECASE | re.ASCII
)
_ADDRESS = re.compile(r"([\d.]+|\[[^]/]*\]):(\d{1,5})")
_ADDRESS_PATTERN = re.compile(r"([\d.]+|(\d+\.){0,3}\*|\[[^]/*]*(:\*)?\]):(\d{1,5}|\*|\{ephemeral\})")
_TEXT = r"(?:[^\\*?#{]|\\.)*"
_WILDCARD = re.compile(rf"({_TEXT})(\*|\?+)({_TEXT})")
_PLAIN = re.compile(rf"{_TEXT}(?:#{_TEXT})*")
_HASHED = re.compile(r"\{[\da-f]{16}(?::(\d{1,4}):(\d{1,4}):(\d{1,4}))?\}")
_NAMELESS = ("", "*", ANY_DEPTH, NUMBERED, DOCUMENT)
_NUMBERED_KIND = re.compile(r"\*#\*\.[a-z\d]+")

Shape = tuple[int, int, int]
"""Of a part with a wildcard: the lengths of the text before and after it, and its `?`s, or 0 for a `*`."""


def literal(name: str) -> str:
    """The pattern that matches this name alone. /bin is /usr/bin, and /var/run is /run."""
    if _ALIASES.match(name):
        name = name.removeprefix("/var") if name.startswith("/var") else "/usr" + name
    return printable(_SPECIAL.sub(r"\\\g<0>", name) if _SPECIAL.search(name) else name)


def folded(text: str) -> str:
    return _NUMBER.sub("#", text)


def parts_of(path: str) -> list[str]:
    return path.split("/", _DEEPEST)


def extension_of(name: str) -> str:
    """In lower case, and past the numbers of a version or a rotation."""
    match = _EXTENSION.search(name)
    return match[1].lower() if match else ""


def is_address(name: str) -> bool:
    return bool(_ADDRESS.fullmatch(name))


def is_relative(name: str) -> bool:
    return not name.startswith(("/", "@")) and not _ADDRESS_PATTERN.fullmatch(name)


def is_ephemeral(port: str) -> bool:
    return int(port) >= _FIRST_EPHEMERAL


def subnets_of(host: str) -> list[str]:
    """From the narrowest to `*`."""
    if host.startswith("["):
        return [host.rpartition(":")[0] + ":*]", "*"]
    numbers = host.split(".")
    return [".".join([*numbers[:kept], "*"]) for kept in (3, 2, 1, 0)]


def has_wildcard(pattern: str) -> bool:
    """A `#` does not count."""
    return bool(re.search(r"[*?{]", re.sub(r"\\.", "", pattern)))


def checked(pattern: str) -> str:
    """Raises ValueError for what is no pattern, or could never match."""
    if _ADDRESS_PATTERN.fullmatch(pattern):
        return pattern
    if re.fullmatch(r"[\d.*]+(/\d+)?:[^/]*", pattern):
        raise ValueError("an address is written as 10.0.0.5:443, 10.0.0.*:443, *:443 or 10.0.0.5:*")
    if not pattern or not pattern.isprintable():
        raise ValueError("a pattern is not empty, and spells out control characters")
    for part in parts_of(pattern):
        if part in _NAMELESS or any(form.fullmatch(part) for form in (_WILDCARD, _NUMBERED_KIND, _HASHED)):
            continue
        if not _PLAIN.fullmatch(part):
            raise ValueError(f"{part} may have one * or one run of ?, or any number of #, but no more")
        if "#" in re.sub(r"\\.", "", part) and re.search(r"\d", part):
            raise ValueError(f"{part} must have # for all of its numbers, or for none")
    return literal(alias[0]) + pattern[alias.end() :] if (alias := _ALIASES.match(pattern)) else pattern


def hashed(pattern: str, salt: int) -> str:
    """The same pattern with no readable name. With the salt 0, names stay as they are."""
    if not salt:
        return pattern
    if _ADDRESS_PATTERN.fullmatch(pattern):
        return _hash(salt, pattern, None)
    return "/".join(
        part if part in _NAMELESS or _HASHED.fullmatch(part) else _hash(salt, part, _shape_of(part))
        for part in parts_of(pattern)
    )


def hashed_name(name: str, salt: int) -> str:
    """For a workload, program or user."""
    name = printable(name)
    return _hash(salt, name, None) if salt and name and not _HASHED.fullmatch(name) else name


@lru_cache(_CACHED)
def _hash(salt: int, part: str, shape: Shape | None) -> str:
    return f"{{{key_of(salt, part):016x}{''.join(f':{length}' for length in shape or ())}}}"


def _shape_of(part: str) -> Shape | None:
    if match := _HASHED.fullmatch(part):
        return (int(match[1]), int(match[2]), int(match[3])) if match[1] else None
    if ("*" in part or "?" in part) and part != ANY_DEPTH and (match := _WILDCARD.fullmatch(part)):
        return len(match[1]), len(match[3]), match[2].count("?")
    return None


class _Node:
    """A folder in the tree of patterns."""

    __slots__ = ("ends", "folders", "is_any_depth", "shapes")

    def __init__(self, is_any_depth: bool = False) -> None:
        self.folders: dict[str, _Node] = {}
        self.ends: dict[str, str] = {}
        """By their last part, the patterns that end here."""
        self.shapes: set[Shape] = set()
        self.is_any_depth = is_any_depth


class Patterns:
    """With `hidden_too`, wildcards also match hidden names, as those of a ban must."""

    def __init__(self, patterns: Iterable[str], salt: int = 0, hidden_too: bool = False) -> None:
        self._patterns, self._salt, self._hidden_too = set(patterns), salt, hidden_too
        self._root = _Node()
        self._nodes_at = lru_cache(_CACHED)(self._walk)
        for pattern in sorted(self._patterns):
            node, parts = self._root, parts_of(pattern)
            *folders, last = [*parts, "*"] if parts[-1] == ANY_DEPTH else parts
            for part in folders:
                if part not in node.folders:
                    node.folders[part] = _Node(part == ANY_DEPTH)
                    node.shapes.update(filter(None, [_shape_of(part)]))
                node = node.folders[part]
            node.ends[last] = pattern
            node.shapes.update(filter(None, [_shape_of(last)]))

    def __contains__(self, name: str) -> bool:
        return literal(name) in self._patterns or next(self.matching(name), None) is not None

    def matching(self, name: str) -> Iterator[str]:
        """The patterns that match a path or an address."""
        if address := _ADDRESS.fullmatch(name):
            host, port = address.groups()
            ports = [port, "*", *[EPHEMERAL] * is_ephemeral(port)]
            labels = (hashed(f"{a}:{b}", self._salt) for a in (host, *subnets_of(host)) for b in ports)
            yield from filter(None, map(self._root.ends.get, labels))
            return
        *folders, last = parts_of(literal(name))
        for node in self._nodes_at(tuple(folders)):
            if node.ends:
                yield from filter(None, map(node.ends.get, self._labels(last, node)))

    def allow_as_folder(self, action: str, folder: str) -> bool:
        """A folder that a pattern leads through may be listed or made."""
        if action not in ("read", "write") or extension_of(folder.rpartition("/")[2]):
            return False
        *above, last = parts_of(literal(folder))
        nodes = self._nodes_at(tuple(above))
        return any(label in node.folders for node in nodes for label in self._labels(last, node))

    def may_match(self, name: str) -> bool:
        """Whether it could match, if the log showed the folder of a relative name or a relative pattern."""
        parts = parts_of(name)
        if is_relative(name):
            return parts[-1] in self._last_parts
        return any("/".join(parts[first:]) in self for first in range(1, len(parts)))

    @cached_property
    def _last_parts(self) -> "Patterns":
        return Patterns({parts_of(pattern)[-1] for pattern in self._patterns} - {ANY_DEPTH}, self._salt)

    def _walk(self, folders: tuple[str, ...]) -> list[_Node]:
        nodes = [self._root]
        if folders:
            above, name = self._nodes_at(folders[:-1]), folders[-1]
            found = (node.folders.get(label) for node in above for label in self._labels(name, node))
            nodes = [*filter(None, found), *(n for n in above if n.is_any_depth and self._is_visible(name))]
        deeper = [node.folders[ANY_DEPTH] for node in nodes if ANY_DEPTH in node.folders]
        return list(dict.fromkeys(nodes + deeper))

    def _is_visible(self, name: str) -> bool:
        return self._hidden_too or not name.startswith(".")

    def _labels(self, name: str, node: _Node) -> Iterator[str]:
        """Each part that would match this name, as the tree spells it."""
        salt, is_visible = self._salt, self._is_visible(name)
        yield _hash(salt, name, None) if salt and name else name
        if not name:
            return
        extension = _EXTENSION.search(name)
        stem = name[: extension.start()] + extension[1].lower() if extension else name
        for shape in node.shapes:
            before, after, width = shape
            for text in {name, stem} if is_visible or before else ():
                middle = text[before : len(text) - after]
                fills_width = not width or (len(middle) == width and "." not in middle)
                if fills_width and len(text) >= before + after:
                    label = text[:before] + ("?" * width or "*") + text[len(text) - after :]
                    yield _hash(salt, label, shape) if salt and label != "*" else label
        if is_visible and extension and extension[1].lower() in DOCUMENTS:
            yield DOCUMENT
        if (label := folded(name)) != name:
            yield _hash(salt, label, None) if salt else label
            if is_visible:
                yield NUMBERED
            if is_visible and extension:
                yield hashed(NUMBERED + extension[1].lower(), salt)
