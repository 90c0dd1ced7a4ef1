"""A profile as YAML, for people to review, compare and edit."""

from collections.abc import Sequence
from typing import Any

import yaml
from pydantic import ValidationError

from tracecrf.errors import TracecrfError
from tracecrf.rules.profile import Document, Profile

_HEADER = """\
# In a pattern, # is a number or a hash, * any text, ? one character, and ** any number of folders.
# To forbid something, add this to the exceptions, with a workload, program or user to narrow it:
#   - {rule: new_object, never: true, patterns: [/etc/shadow, /root/**]}
"""
_HASHED = "# This detector holds no readable names, so each is a {hash}. `tracecrf learn` keeps them.\n"
_DEEPEST = 8


def to_yaml(profile: Profile) -> str:
    document = Document.model_construct(**{name: getattr(profile, name) for name in Document.model_fields})
    fields = document.model_dump(exclude_defaults=True)
    workloads = sorted(
        fields.get("workloads", []),
        key=lambda one: [one.get(key, "") for key in ("workload", "program", "user")],
    )
    for one in workloads:
        one.update({key: _sorted(value) for key, value in one.items()})
    fields |= {"workloads": workloads, "exceptions": fields.get("exceptions", [])}
    text = yaml.dump(fields, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True, width=1 << 20)
    return _HEADER + _HASHED * bool(profile.salt) + text


def from_yaml(content: bytes, path: str) -> Document:
    """Every value is read as text first, so that a program called `yes` stays one."""
    try:
        root = yaml.compose(content, yaml.CBaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else content[: getattr(error, "position", 0)].count(b"\n")
        raise TracecrfError(
            f"{path}, line {line + 1}: {getattr(error, 'problem', 'this is not UTF-8 text')}"
        ) from None
    fields = _plain(root, path, 0) if root else None
    if not isinstance(fields, dict) or "workloads" not in fields:
        raise TracecrfError(f"{path}, line 1: this is no profile: edit what `tracecrf profile` prints")
    try:
        return Document.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        key = next((step for step in reversed(fault["loc"]) if isinstance(step, str) and step != "[key]"), "")
        message = (
            fault["msg"]
            .removeprefix("Value error, ")
            .replace("Extra inputs are not permitted", "there is no such key")
        )
        raise TracecrfError(f"{path}, line {_line(root, fault['loc'])}: {key}: {message}") from None


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return sorted(value) if isinstance(value, list) else value


def _plain(node: yaml.Node, path: str, depth: int) -> Any:
    if depth > _DEEPEST:
        raise TracecrfError(f"{path}, line {node.start_mark.line + 1}: this is nested too deeply")
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, path, depth + 1) for item in node.value]
    fields, seen = {}, set()
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.value in seen:
            raise TracecrfError(
                f"{path}, line {key.start_mark.line + 1}: a key must be a name, and come once"
            )
        seen.add(key.value)
        if value.value == "" and not value.style:  # Its last item was deleted.
            if key.value in ("patterns", "workload", "program", "user", "action"):
                raise TracecrfError(
                    f"{path}, line {key.start_mark.line + 1}: {key.value} is empty: delete its entry"
                )
        else:
            fields[key.value] = _plain(value, path, depth + 1)
    return fields


def _line(node: yaml.Node, steps: Sequence[str | int]) -> int:
    line = node.start_mark.line
    for step in steps:
        if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            node = node.value[step]
            line = node.start_mark.line
        elif isinstance(node, yaml.MappingNode):
            line, node = next(
                ((k.start_mark.line, v) for k, v in node.value if k.value == step), (line, node)
            )
    return line + 1
