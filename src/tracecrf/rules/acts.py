"""What a call does to its objects, in the terms of a profile."""

import re
from collections.abc import Iterator

from tracecrf.rules.exceptions import Action
from tracecrf.rules.patterns import folded, is_address
from tracecrf.traces import Object

_BYTECODE = re.compile(r"(.*/__pycache__)(?:/[^/]*\.pyc\.\d+)?")
_ROTATION = re.compile(r"[-._]\d[-._\d]*$")
_DESCRIPTOR = re.compile(r"/(proc/[^/]+|dev)/fd/\d+")
_SYSTEM = ("/etc/", "/usr/", "/bin/", "/sbin/", "/lib", "/proc/", "/sys/", "/dev/")

Act = tuple[Action, str]


def acts_of(item: Object, follows_links: bool = True) -> Iterator[Act]:
    """Without `follows_links`, links that only the system or a deploy would make are not followed."""
    action, name, old_name, real_name = item
    if action == "rename":
        # To rotate a log, or to put Python's bytecode in place, is no more than to write it.
        if _BYTECODE.fullmatch(old_name) and old_name.startswith(name):
            action, name, old_name = "write", old_name, ""
        elif old_name and _ROTATION.sub("", name) == _ROTATION.sub("", old_name) != name:
            action, name, old_name = "write", _ROTATION.sub("", name), ""
        else:
            yield "write", name
            action, name, old_name = "remove", old_name, ""
    if action == "write" and "__pycache__" in name and (cache := _BYTECODE.fullmatch(name)):
        # Python compiles what it imports, into a file of this form.
        yield "read", f"{cache[1]}/__init__.pyc"
        return
    if old_name:
        yield "link" if action == "write" else "connect", old_name
    if name and not (real_name and _DESCRIPTOR.fullmatch(name)):
        yield action, name  # type: ignore[misc]
    if real_name and (follows_links or _DESCRIPTOR.fullmatch(name) or _is_disguise(name, real_name)):
        yield action, real_name  # type: ignore[misc]


def _is_disguise(name: str, real_name: str) -> bool:
    own, real = (folded(path.rpartition("/")[2]) for path in (name, real_name))
    return own != real and not name.startswith(_SYSTEM) and not is_address(name)
