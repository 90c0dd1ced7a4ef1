"""Generalises from the network addresses that a program has used to those that it may use."""

import re
from collections import defaultdict
from collections.abc import Callable

from tracecrf.programs.keys import key_of
from tracecrf.programs.names import Uses

_ADDRESS = re.compile(r"([\d.]+|\[[^]/]*\]):(\d{1,5})")
_FIRST_EPHEMERAL = 32768
_MANY_IN_SUBNET = 3
_MANY_SUBNETS = 8
_ANY = "*"


def is_address(name: str) -> bool:
    return bool(_ADDRESS.fullmatch(name))


def learn_addresses(root: int, action: str, uses: Uses) -> set[int]:
    """A host or an ephemeral port becomes a wildcard where it has been seen to vary."""
    lone: dict[str, list[int]] = defaultdict(list)
    for name, use in uses.items():
        host, port = _split(name)
        if _is_ephemeral(port) and len(use) == 1:
            lone[host].extend(use)
    # Two in one recording may be two fixed backends.
    varying = {
        host for host, found in lone.items() if action == "bind" or len(found) > 2 or len(set(found)) > 1
    }
    hosts: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for host, port in map(_split, uses):
        hosts[_ANY if host in varying and _is_ephemeral(port) else port][_subnet(host)].add(host)

    keys = set()
    for port, subnets in hosts.items():
        labels = {_ANY} if len(subnets) >= _MANY_SUBNETS else set()
        for subnet, members in subnets.items():
            labels |= {subnet} if len(members) >= _MANY_IN_SUBNET else members
        keys |= {key_of(root, f"{label} {port}") for label in labels}
    return keys


def is_familiar_address(root: int, name: str, known: Callable[[int], bool]) -> bool:
    host, port = _split(name)
    ports = [port, _ANY] if _is_ephemeral(port) else [port]
    return any(known(key_of(root, f"{a} {b}")) for a in (host, _subnet(host), _ANY) for b in ports)


def _split(name: str) -> tuple[str, str]:
    host, _, port = name.rpartition(":")
    return host, port


def _subnet(host: str) -> str:
    return host.rpartition(":" if host.startswith("[") else ".")[0] + "/"


def _is_ephemeral(port: str) -> bool:
    return not 0 < int(port) < _FIRST_EPHEMERAL
