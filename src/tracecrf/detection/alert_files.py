"""Reads back what `watch --json` wrote, for `accept`."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from tracecrf.errors import TracecrfError
from tracecrf.rules.exceptions import Action, RuleException, RuleName, Scope, StrictModel
from tracecrf.rules.patterns import literal
from tracecrf.rules.workloads import Workload
from tracecrf.terminal import tell

_HEAD = 1 << 20


class _Evidence(StrictModel):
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

    @property
    def scope(self) -> Scope:
        workload = Workload(self.workload, self.program, self.user)
        return Scope(Workload() if self.rule == "model_verdict" else workload, self.rule, self.action)


class _Fields(BaseModel):
    incident: int | None = Field(None, alias="tracecrf.incident")
    detector: str | None = Field(None, alias="tracecrf.detector")
    evidence: list[_Evidence] | None = Field(None, alias="tracecrf.evidence")


class _Alert(BaseModel):
    hostname: str | None = None
    output_fields: _Fields


def is_alert_file(path: str) -> bool:
    if not (file := Path(path).expanduser()).is_file():
        return False
    with file.open("rb") as opened:
        head = opened.read(_HEAD)
    return b'"output_fields"' in head and b'"tracecrf.' in head


def names_in(paths: Sequence[str], incidents: Sequence[int], checksum: str) -> Iterator[tuple[Scope, str]]:
    """The evidence of these incidents, or with none given, of all."""
    origins: dict[int, set[tuple[str | None, str | None]]] = defaultdict(set)
    for where, alert in (pair for path in paths for pair in _alerts(path)):
        fields = alert.output_fields
        if fields.incident is None or (incidents and fields.incident not in incidents):
            continue
        if fields.evidence is None:
            raise TracecrfError(f"{where}: it has no tracecrf.evidence: take it from watch --json --output")
        origins[fields.incident].add((alert.hostname, fields.detector))
        yield from ((one.scope, name) for one in fields.evidence for name in one.names)
    for number in incidents:
        if not origins[number]:
            raise TracecrfError(f"the alerts of incident {number} are not there")
        if len(origins[number]) > 1:
            raise TracecrfError(f"incident {number} comes from several hosts or detectors: keep one's lines")
    if any(detector != checksum for own in origins.values() for _, detector in own):
        tell("warning: some of these alerts were raised by another detector")


def _alerts(path: str) -> Iterator[tuple[str, _Alert]]:
    """Lines that are no JSON objects are passed over: a command's own output may lie among the alerts."""
    with Path(path).expanduser().open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if '"output_fields"' not in line:
                continue
            try:
                yield (where := f"{path}, line {number}"), _Alert.model_validate(json.loads(line))
            except (ValueError, RecursionError) as error:
                fault = error.errors()[0]["msg"] if isinstance(error, ValidationError) else "it is not whole"
                raise TracecrfError(f"{where}: this is no alert of watch --json: {fault}") from None
