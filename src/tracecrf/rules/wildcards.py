"""From names to patterns, by one rule: a place admits new names as far as training kept bringing them."""

# ruff: noqa: RUF071 (names are meant to be compared character by character)

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from os.path import commonprefix
from typing import TypeVar

from tracecrf.rules.folders import RECURRING, VERSION, Arrival, Folder, Name, Names, take_code
from tracecrf.rules.patterns import (
    DOCUMENT,
    DOCUMENTS,
    EPHEMERAL,
    NUMBERED,
    extension_of,
    folded,
    is_address,
    is_ephemeral,
    subnets_of,
)

_LEAST_ARRIVALS = 3
_FLOOD = 1000
"""So many names get a wildcard even if they all came at once."""
_ALIKE_FOLDERS = 4
_UNLIKE_FILES = 32
"""It takes so many files with no extension or prefix in common to get `*`, which admits any file at all."""
_RANDOM_WIDTH = 5
_MKSTEMP = re.compile(r"(?=.*[A-Z\d])(?=.*[a-z])\w{6,10}")
_CLOSED = ("/", "/etc/")
"""These hold everybody's secrets, so only names with a common beginning get a wildcard there."""
_ALWAYS = Arrival(0, RECURRING)

Learned = dict[str, Arrival]
"""Patterns, each with the arrival of its name. A wildcard counts as recurring."""
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def keep_coming(names: Collection[Name | Folder], are_random: bool = False) -> bool:
    """Whether they first came at three different times. For random names, two will do."""
    arrivals = {name.arrival for name in names}
    if are_random and sum(arrival.period != RECURRING for arrival in arrivals) > 1:
        return True
    return len(arrivals) >= _LEAST_ARRIVALS or len(names) >= _FLOOD


def learn_patterns(action: str, names: Iterable[Name], written: Collection[str] = ()) -> Learned:
    """The names are literal patterns. `written` is as for `take_code`."""
    kinds = _grouped(names, lambda name: is_address(name.example))
    root = Folder.of(kinds[False])
    code = list(take_code(root, written)) if action == "read" else []
    return dict([*_addresses(kinds[True]), *_paths(root, "", action)]) | dict.fromkeys(code, _ALWAYS)


def _paths(folder: Folder, path: str, action: str) -> Iterator[tuple[str, Arrival]]:
    files = dict(folder.files)
    if action == "run":
        # A program never gets a wildcard for its name, but python3.11 stands for python3.12.
        for label, (name, arrival) in files.items():
            yield path + (label if re.fullmatch(r"\D+\d+(\.\d+)+", name) else name), arrival
    else:
        if action in ("read", "write"):  # A folder that patterns lead through needs none of its own.
            files = {label: name for label, name in files.items() if label not in folder.folders}
        for wildcard, members in _file_wildcards(dict(files), action, path in _CLOSED):
            yield path + wildcard, _ALWAYS
            for label in members:
                files.pop(label, None)
        yield from ((path + label, name.arrival) for label, name in files.items())
    for wildcard, members in list(_folder_wildcards(folder, action, path in (*_CLOSED, ""))):
        folder.merge(members, wildcard)
    for label, inner in folder.folders.items():
        yield from _paths(inner, f"{path}{label}/", action)


def _file_wildcards(files: dict[str, Name], action: str, is_closed: bool) -> Iterator[tuple[str, list[str]]]:
    """Each wildcard, with the names that it replaces."""
    visible = [label for label in files if not label.startswith(".") and not is_closed]
    kinds = _grouped(visible, lambda label: extension_of(files[label].example))
    plain = kinds.pop("", [])
    is_growing = keep_coming([files[label] for labels in kinds.values() for label in labels])
    documents = kinds.keys() & DOCUMENTS
    if len(documents) > 1 and (is_growing or any("#" in label for label in visible)):
        yield DOCUMENT, [label for kind in documents for label in kinds.pop(kind) if files.pop(label)]
    for kind, labels in kinds.items():
        # The log does not say whether a link is ever used, so one source stands for others of its kind.
        is_open = (is_growing and len(labels) > 1) or keep_coming([files[label] for label in labels])
        if is_open or action == "link":
            yield f"{_common_words([files.pop(label).example for label in labels])}*{kind}", labels
    yield from _templates(files, action, is_closed)
    for label, (name, _) in files.items():
        kind, (original, _, ending) = extension_of(name), name.rpartition(".")
        if action == "read" and kind and not is_closed and label[0] != "." and VERSION.search(name):
            yield NUMBERED + kind, [label]  # The next build names it differently.
        elif action != "read" and folded(original) in files and _MKSTEMP.fullmatch(ending):
            yield f"{original}.{'?' * len(ending)}", [label]  # It is about to replace the original.
    plain = [label for label in plain if label in files]
    new = [files[label] for label in plain if files[label].arrival != _ALWAYS]
    if len(new) >= _UNLIKE_FILES and keep_coming(new):
        yield "*", plain


def _folder_wildcards(folder: Folder, action: str, is_closed: bool) -> Iterator[tuple[str, list[str]]]:
    """Folders are merged if they have a name's shape in common, or if most keep getting one kind of file."""
    others = {label: inner for label, inner in folder.folders.items() if "*" not in label and label}
    yield from _templates(others, action, is_closed)
    visible = [label for label in others if not label.startswith(".")]
    if is_closed or len(visible) < _ALIKE_FOLDERS:
        return
    holders: dict[tuple[int, str], dict[str, list[Name]]] = defaultdict(lambda: defaultdict(list))
    for label in visible:
        for depth, inner in others[label].walk():
            for own, name in inner.files.items():
                kind = extension_of(name.example)
                holders[depth, DOCUMENT if kind in DOCUMENTS else kind or own][label].append(name)
    alike = {
        label
        for held in holders.values()
        if len(held) >= _ALIKE_FOLDERS and keep_coming([name for names in held.values() for name in names])
        for label in held
    }
    if 2 * len(alike) >= len(visible):
        yield "*", sorted(alike)


def _templates(
    names: dict[str, Name] | dict[str, Folder], action: str, is_closed: bool
) -> Iterator[tuple[str, list[str]]]:
    """Wildcards for made-up names, such as tmp??????. It takes what they cover out of `names`."""
    # Names may belong together by their beginning and length, or failing that by either.
    steps: list[Callable[[str], Hashable]] = [lambda text: (text[:3], len(text)), len, lambda text: text[:4]]
    for step in steps:
        for labels in _grouped(list(names), lambda label: step(names[label].example)).values():  # noqa: B023
            template = len(labels) > 1 and _template({label: names[label] for label in labels}, action)
            if template and _is_no_chance(template, len(labels) / len(names), is_closed):
                yield template, [label for label in labels if names.pop(label)]


def _is_no_chance(template: str, share: float, is_closed: bool) -> bool:
    """Among many names, a few have a beginning or a length in common by chance. `share` is how many do."""
    if template.startswith(("?", "*")):
        return not is_closed and "?" in template and share >= 1 / 2
    return "?" in template or share >= 1 / 8


def _template(names: Names, action: str) -> str | None:
    texts = [name.example for name in names.values()]
    start, widths = commonprefix(texts), set(map(len, texts))
    if "\\" in "".join(texts) or len(widths) > 1:
        start = _common_words(texts)
        is_plain = not any(map(extension_of, texts))
        return f"{start}*" if start and is_plain and keep_coming(names.values()) else None
    ending = re.sub(r"^[^-.]*", "", commonprefix([text[len(start) :][::-1] for text in texts])[::-1])
    # What follows a separator or a digit is the same only by chance.
    longest = max(min(widths) - len(ending) - _RANDOM_WIDTH - 1, 0)
    start = _common_words(texts) or re.sub(r"\d.*", "", start)[:longest]
    middles = [text[len(start) : len(text) - len(ending)] for text in texts]
    if any("." in middle for middle in middles):
        return None
    # A workload makes up the names that it writes. Those that it reads may be words of the same length.
    are_random = action != "read" and len(middles[0]) >= _RANDOM_WIDTH
    if action == "read" and not start and len(texts) < 2 * _ALIKE_FOLDERS:
        return None
    is_made_up = are_random and start and any(map(_MKSTEMP.fullmatch, middles))
    if is_made_up or keep_coming(names.values(), are_random):
        return f"{start}{'?' * len(middles[0])}{ending}"
    return None


def _common_words(texts: list[str]) -> str:
    """Their common beginning, up to a separator, and before any number."""
    match = re.match(r"[^\d\\]*[-_.]", commonprefix(texts))
    return match[0] if match and len(texts) > 1 else ""


def _addresses(names: list[Name]) -> Iterator[tuple[str, Arrival]]:
    by_port = defaultdict(list)
    for host, own in _grouped(names, lambda name: name.example.rpartition(":")[0]).items():
        ports = [Name(address.rpartition(":")[2], arrival) for address, arrival in own]
        high = [port for port in ports if is_ephemeral(port.example)]
        varies = keep_coming(high, len({port.arrival.recording for port in high}) > 1)
        for port, arrival in ports:
            by_port[EPHEMERAL if varies and is_ephemeral(port) else port].append(Name(host, arrival))
    for port, hosts in by_port.items():
        subnets = _grouped(hosts, lambda host: subnets_of(host.example)[0])
        firsts = [min(members, key=lambda host: host.arrival) for members in subnets.values()]
        if len(subnets) >= 2 * _ALIKE_FOLDERS and keep_coming(firsts):
            yield f"*:{port}", _ALWAYS
            continue
        for subnet, members in subnets.items():
            if len({host.example for host in members}) > 1 and keep_coming(hosts):
                yield f"{subnet}:{port}", _ALWAYS
            else:
                yield from ((f"{host}:{port}", _ALWAYS if port == EPHEMERAL else at) for host, at in members)


def _grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
