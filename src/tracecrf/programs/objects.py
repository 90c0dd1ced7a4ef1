"""The objects that each program normally uses."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial

from tracecrf.programs import paths, peers
from tracecrf.programs.keys import failure_key, key_of
from tracecrf.traces import Object

_REMEMBERED = 1 << 14
_LOCATORS = 256

Scopes = tuple[int, int]
"""A program's own, and that of unknown programs. A key is kept once for each scope that has used it, as its
exclusive or with that scope."""


def learn_objects(salt: int, uses: Mapping[Object, set[int]]) -> set[int]:
    """The keys of one program's objects, from the recordings that have each."""
    names: dict[tuple[str, bool], dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for item, use in uses.items():
        for action, name in _acts(item):
            names[action, _is_address(action, name)][name].update(use)
    keys: set[int] = set()
    for (action, is_address), used in names.items():
        keys |= (peers.learn_addresses if is_address else paths.learn_paths)(
            key_of(salt, action), action, used
        )
    return keys


class ObjectMatcher:
    def __init__(self, salt: int, keys: frozenset[int]) -> None:
        self._salt, self._keys = salt, keys
        self._locator = lru_cache(_LOCATORS)(self._new_locator)
        self.is_familiar = lru_cache(_REMEMBERED)(self._is_familiar)

    def has(self, scopes: Scopes, key: int) -> bool:
        own, anyone = scopes
        return key ^ own in self._keys or key ^ anyone in self._keys

    def _is_familiar(self, scopes: Scopes, item: Object) -> bool:
        if all(self._allows(scopes, *act) for act in _acts(item)):
            return True
        if item.action == "remove":  # What it writes there, in a folder from which it removes something.
            clears = self._locator(scopes, "remove")(paths.split(item.name)[0]).has_files()
            return clears and self._allows(scopes, "write", item.name)
        # It reads its own folder, what it has written, or a file that it used to look for in vain.
        return item.action == "read" and (
            item.name == "."
            or self._allows(scopes, "write", item.name)
            or self.has(scopes, failure_key(self._salt, item.name))
        )

    def _allows(self, scopes: Scopes, action: str, name: str) -> bool:
        if _is_address(action, name):
            return peers.is_familiar_address(key_of(self._salt, action), name, partial(self.has, scopes))
        folder, own_name = paths.split(name)
        if self._locator(scopes, action)(folder).allows(own_name, action):
            return True
        return paths.ends_alike(key_of(self._salt, action), name, partial(self.has, scopes))

    def _new_locator(self, scopes: Scopes, action: str) -> Callable[[str], paths.Place]:
        return paths.locator(key_of(self._salt, action), partial(self.has, scopes))


def _acts(item: Object) -> Iterator[tuple[str, str]]:
    if item.action == "rename":
        yield "write", item.name
        if item.old_name:
            yield "remove", item.old_name
    else:
        yield item.action, item.name


def _is_address(action: str, name: str) -> bool:
    return action in ("connect", "bind") and peers.is_address(name)
