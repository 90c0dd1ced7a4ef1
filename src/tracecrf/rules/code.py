"""Code is loaded lazily and changes with each upgrade, so a tree of code is learned as a whole."""

from collections import Counter
from collections.abc import Collection, Iterator

from tracecrf.rules.folders import LIBRARY, Folder
from tracecrf.rules.patterns import ANY_DEPTH, extension_of

_LANGUAGES = [
    ".py .pyc",
    ".js .mjs .cjs .node",
    ".jar .class",
    ".php",
    ".rb",
    ".pm",
    ".lua",
    ".beam",
    ".dll",
    ".so",
]
CODE = {extension: tuple(language.split()) for language in _LANGUAGES for extension in language.split()}
"""For each extension of code, those of its language."""
_SHARED = ("", "/", "/tmp/", "/var/tmp/", "/dev/shm/", "/etc/")


def is_code(path: str) -> bool:
    return extension_of(path.rpartition("/")[2]) in CODE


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
                    if label.startswith(".") or CODE.get(extension_of(name.example)) not in languages
                }
    for label, inner in folder.folders.items():
        yield from take_code(inner, written, f"{path}{label}/")


def _visible(folder: Folder) -> Iterator[Folder]:
    yield folder
    for label, inner in folder.folders.items():
        if not label.startswith("."):
            yield from _visible(inner)


def _languages(folders: Collection[Folder] | Iterator[Folder]) -> set[tuple[str, ...]]:
    extensions = {extension_of(name.example) for folder in folders for name in folder.files.values()}
    return {CODE[extension] for extension in extensions & CODE.keys()}
