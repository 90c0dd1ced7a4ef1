"""A profile as YAML, for people to review, compare and edit."""

from collections.abc import Sequence
from typing import Any

import yaml
from pydantic import ValidationError

from tracecrf.errors import TracecrfError
from tracecrf.rules.profile import Document, Profile

_HEADER = """\
# In a pattern, # is a number or a hash, * any text, ? one character, and ** any number of folders.
# A count alerts above its limit, and loses its fade at each familiar call. Leave each id as it is.
# To forbid something, add this to the exceptions, with a workload, program or user to narrow it:
#   - {rule: new_object, never: true, patterns: [/etc/shadow, /root/**]}
"""
_HASHED = "# This detector holds no readable names, so each is a {hash}. `tracecrf learn` keeps them.\n"
_DEEPEST = 8


def to_yaml(profile: Profile) -> str:
    fields = profile.model_dump(include={"unknown_programs", "exceptions"}, exclude_defaults=True)
    ordered = sorted(profile.workloads, key=lambda one: one.who)
    dumped = (one.model_dump(exclude_defaults=True) for one in ordered)
    workloads = [{key: _sorted(value) for key, value in one.items()} for one in dumped]
    fields |= {"workloads": workloads, "exceptions": fields.pop("exceptions", [])}
    text = yaml.dump(fields, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True, width=1 << 20)
    return _HEADER + _HASHED * bool(profile.salt) + text


def from_yaml(content: bytes, path: str) -> Document:
    """Every value is read as text first, so that a program called `yes` stays one."""
    try:
        root = yaml.compose(content, yaml.CBaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else content[: getattr(error, "position", 0)].count(b"\n")
        raise _refusal(path, line, getattr(error, "problem", "this is not UTF-8 text")) from None
    fields = _plain(root, path, 0) if root else None
    if not isinstance(fields, dict) or "workloads" not in fields:
        raise _refusal(path, 0, "this is no profile: edit what `tracecrf profile` prints")
    try:
        return Document.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        key = next((step for step in reversed(fault["loc"]) if isinstance(step, str) and step != "[key]"), "")
        message = "there is no such key" if fault["type"] == "extra_forbidden" else fault["msg"]
        message = message.removeprefix("Value error, ")
        raise _refusal(path, _line(root, fault["loc"]), f"{key}: {message}") from None


def _refusal(path: str, lines_before: int, problem: str) -> TracecrfError:
    return TracecrfError(f"{path}, line {lines_before + 1}: {problem}")


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return sorted(value) if isinstance(value, list) else value


def _plain(node: yaml.Node, path: str, depth: int) -> Any:
    if depth > _DEEPEST:
        raise _refusal(path, node.start_mark.line, "this is nested too deeply")
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, path, depth + 1) for item in node.value]
    fields, seen = {}, set()
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.value in seen:
            raise _refusal(path, key.start_mark.line, "a key must be a name, and come once")
        seen.add(key.value)
        if value.value != "" or value.style:
            fields[key.value] = _plain(value, path, depth + 1)
        elif key.value in ("patterns", "workload", "program", "user", "action"):
            # Its last item was deleted, and without the key, an exception would hold for everything.
            raise _refusal(path, key.start_mark.line, f"{key.value} is empty: delete its entry")
    return fields


def _line(node: yaml.Node, steps: Sequence[str | int]) -> int:
    """Of the key or item that the steps lead to."""
    found = node
    for step in steps:
        if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            found = node = node.value[step]
        elif isinstance(node, yaml.MappingNode):
            found, node = next((pair for pair in node.value if pair[0].value == step), (found, node))
    return found.start_mark.line
