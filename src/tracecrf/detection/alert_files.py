"""Reads back what `watch --json` wrote, for `accept`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from tracecrf.errors import TracecrfError
from tracecrf.rules.exceptions import Action, RuleException, RuleName, Schema
from tracecrf.rules.patterns import literal
from tracecrf.terminal import tell

_HEAD = 1 << 20


class Accusation(Schema):
    """One entry of an alert's `tracecrf.evidence`."""

    workload: str
    program: str
    user: str
    rule: RuleName
    action: Action | None
    names: list[str]

    @model_validator(mode="after")
    def _makes_an_exception(self) -> Self:
        if (self.action is None) == (self.rule in ("new_object", "bulk")):
            raise ValueError("its action does not suit its rule")
        RuleException(rule=self.rule, action=self.action, patterns=list(map(literal, self.names)))
        return self


class _Fields(BaseModel):
    incident: int | None = Field(None, alias="tracecrf.incident")
    detector: str | None = Field(None, alias="tracecrf.detector")
    evidence: list[Accusation] | None = Field(None, alias="tracecrf.evidence")


class _Alert(BaseModel):
    hostname: str | None = None
    output_fields: _Fields


def is_alert_file(path: str) -> bool:
    if not (file := Path(path).expanduser()).is_file():
        return False
    with file.open("rb") as opened:
        head = opened.read(_HEAD)
    return b'"output_fields"' in head and b'"tracecrf.' in head


def accusations_in(paths: Sequence[str], incidents: Sequence[int], checksum: str) -> Iterator[Accusation]:
    """Of these incidents, or with none given, of all."""
    origins: dict[int, set[tuple[str | None, str | None]]] = {number: set() for number in incidents}
    for where, alert in (pair for path in paths for pair in _alerts(path)):
        fields = alert.output_fields
        if fields.incident is None or (incidents and fields.incident not in incidents):
            continue
        if fields.evidence is None:
            raise TracecrfError(
                f"{where}: this alert has no tracecrf.evidence: take it from watch --json --output"
            )
        origins.setdefault(fields.incident, set()).add((alert.hostname, fields.detector))
        yield from fields.evidence
    for number in incidents:
        if len(origins[number]) != 1:
            problem = (
                "come from several hosts or detectors: keep the lines of one"
                if origins[number]
                else "are not there"
            )
            raise TracecrfError(f"the alerts of incident {number} {problem}")
    if any(detector != checksum for own in origins.values() for _, detector in own):
        tell("warning: some of these alerts were raised by another detector")


def _alerts(path: str) -> Iterator[tuple[str, _Alert]]:
    """Lines that are no JSON objects are passed over: a command's own output may lie among the alerts."""
    with Path(path).expanduser().open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if '"output_fields"' in line:
                try:
                    yield f"{path}, line {number}", _Alert.model_validate(json.loads(line))
                except (ValueError, RecursionError) as error:
                    fault = (
                        error.errors()[0]["msg"] if isinstance(error, ValidationError) else "it is not whole"
                    )
                    raise TracecrfError(
                        f"{path}, line {number}: this is no alert of watch --json: {fault}"
                    ) from None
