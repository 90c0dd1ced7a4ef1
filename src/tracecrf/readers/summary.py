"""What `tracecrf inspect` shows."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import numpy as np

from tracecrf.escaping import printable
from tracecrf.readers.pipeline.context import Columns
from tracecrf.terminal import write_lines
from tracecrf.traces import Skipped, Source, Traces

COMMONEST = 10
MAX_SHOWN = 20
COUNTING_BLOCK = 1 << 20


def inspect(
    paths: list[str],
    *,
    architecture: str | None,
    as_json: bool,
    format: str | None = None,
    columns: Columns = None,
) -> None:
    from tracecrf.readers.reading import read_traces

    traces = read_traces(*paths, architecture=architecture, format=format, columns=columns, positions=False)
    facts = summarise(traces)
    write_lines([json.dumps(facts)] if as_json else _lines(facts, traces.skipped))


def summarise(traces: Traces) -> dict[str, Any]:
    counts = np.zeros(len(traces.vocabulary), np.int64)
    for start in range(0, len(traces.calls), COUNTING_BLOCK):  # bincount widens its input fourfold.
        counts += np.bincount(traces.calls[start : start + COUNTING_BLOCK], minlength=len(counts))
    calls = sorted(zip(traces.vocabulary, counts.tolist(), strict=True), key=lambda pair: (-pair[1], pair[0]))
    lengths = np.sort(traces.lengths).tolist()
    labels = Counter([] if traces.labels is None else traces.labels.tolist())
    return {
        "traces": len(traces),
        "calls": len(traces.calls),
        "distinct_traces": int(traces.sequence_ids.max()) + 1,
        "skipped_lines": sum(skip.count for skip in traces.skipped),
        "formats": dict(Counter(source.kind for source in traces.sources)),
        "forms": _forms(traces.sources),
        "kinds": dict(Counter(filter(None, traces.kinds or ()))),
        "architectures": sorted({name for source in traces.sources for name in source.architectures}),
        "labels": {
            name: labels[label] for label, name in enumerate(["normal", "intrusion"]) if labels[label]
        },
        "lengths": {"shortest": lengths[0], "median": lengths[len(lengths) // 2], "longest": lengths[-1]},
        "distinct_calls": int(np.count_nonzero(counts)),
        "commonest_calls": {name: count for name, count in calls[:COMMONEST] if count},
        "objects": _objects(traces),
        "programs": _programs(traces),
        "skipped": [asdict(skip) for skip in traces.skipped],
    }


def _objects(traces: Traces) -> dict[str, Any] | None:
    if traces.objects is None or not any(source.has_objects for source in traces.sources):
        return None
    counts = np.bincount(traces.objects[traces.objects != 0])
    actions: Counter[str] = Counter()
    for number in (used := np.flatnonzero(counts).tolist()):
        actions[traces.object_table[number].action] += counts.item(number)
    return {
        "calls": actions.total(),
        "distinct": int(np.count_nonzero(counts)),
        "unknown": sum(counts.item(number) for number in used if not traces.object_table[number].name),
        "actions": dict(actions.most_common()),
        "files_without": sum(not source.has_objects for source in traces.sources),
        "only_these_calls": any(source.only_objects for source in traces.sources),
    }


def _programs(traces: Traces) -> dict[str, int]:
    """How many traces run each program, from their start or later."""
    programs = {(trace, process.program) for trace, process in enumerate(traces.process_table or ())}
    if traces.objects is not None:
        is_run = np.array([found.action == "run" for found in traces.object_table])
        runs = np.flatnonzero(is_run[traces.objects])
        runs = runs if traces.errors is None else runs[traces.errors[runs] == 0]
        owners = np.searchsorted(traces.offsets, runs, "right") - 1
        names = (traces.object_table[number].name for number in traces.objects[runs].tolist())
        programs.update(zip(owners.tolist(), names, strict=True))
    return dict(Counter(sorted(program for _, program in programs if program)).most_common())


def _describe_objects(objects: dict[str, Any] | None) -> list[str]:
    if objects is None:
        return ["none: the capture does not name files, programs or peers"]
    return [
        f"{_plural(objects['calls'], 'call')} ({objects['distinct']:,} distinct objects)",
        ", ".join(f"{action} {count:,}" for action, count in objects["actions"].items()),
        f"hidden in {_plural(objects['unknown'], 'call')}" if objects["unknown"] else "",
        f"none in {_plural(objects['files_without'], 'file')}" if objects["files_without"] else "",
        "recorded without the other calls" if objects["only_these_calls"] else "",
    ]


def _forms(sources: Iterable[Source]) -> list[dict[str, Any]]:
    """The files that were understood in each way."""
    paths = defaultdict(list)
    for source in sources:
        paths[source.kind, source.form, source.columns].append(source.path)
    return [
        {"format": kind, "form": form, "columns": dict(pair.split("=", 1) for pair in pairs), "files": files}
        for (kind, form, pairs), files in paths.items()
    ]


def _describe_form(form: dict[str, Any]) -> str:
    first, *others = form["files"]
    files = f"{first} and {len(others):,} more" if others else first
    how = ", ".join(filter(None, [form["format"], form["form"]]))
    columns = ",".join(f"{role}={name}" for role, name in form["columns"].items())
    return printable(f"{files}: {how}" + (f"; columns {columns}" if columns else ""))


def describe_skipped(skipped: Iterable[Skipped]) -> list[str]:
    """A line for each record, those that lost calls first."""
    skips = sorted(skipped, key=lambda skip: not skip.lost_calls)
    lines = []
    for skip in skips[:MAX_SHOWN]:
        what = "skipped"
        if skip.count:
            numbers = ", ".join(map(str, skip.lines))
            more = f" and {skip.count - len(skip.lines):,} more" if skip.count > len(skip.lines) else ""
            what = f"skipped {_plural(skip.count, 'line', counted=False)} {numbers}{more}"
        events = f" ({_plural(skip.events, 'event')})" if skip.events else ""
        lines.append(f"{printable(skip.path)}: {what}: {skip.reason}{events}")
    if rest := skips[MAX_SHOWN:]:
        files = _plural(len({skip.path for skip in rest}), "file")
        lines.append(f"and more in {files}; `tracecrf inspect --json` lists them all")
    return lines


def _plural(count: int, noun: str, counted: bool = True) -> str:
    word = noun if count == 1 else f"{noun}s"
    return f"{count:,} {word}" if counted else word


def _first_few(lines: list[str]) -> list[str]:
    return lines if len(lines) <= MAX_SHOWN else [*lines[:MAX_SHOWN], "and more; `--json` lists them all"]


def _lines(facts: dict[str, Any], skipped: Iterable[Skipped]) -> list[str]:
    rows = {
        "Formats": [
            ", ".join(f"{kind} ({_plural(count, 'file')})" for kind, count in facts["formats"].items())
        ],
        "Read as": _first_few(list(map(_describe_form, facts["forms"]))),
        "Architectures": [", ".join(facts["architectures"])],
        "Traces": [f"{facts['traces']:,} ({facts['distinct_traces']:,} distinct)"],
        "Labels": [", ".join(f"{count:,} {name}" for name, count in facts["labels"].items())],
        "Kinds": _first_few([f"{printable(kind)} ({count:,})" for kind, count in facts["kinds"].items()]),
        "Calls": [f"{facts['calls']:,} ({facts['distinct_calls']:,} distinct)"],
        "Lengths": [", ".join(f"{name} {length:,}" for name, length in facts["lengths"].items())],
        "Commonest": [
            f"{name:<20} {count:>12,} {count / facts['calls']:>6.1%}"
            for name, count in facts["commonest_calls"].items()
        ],
        "Objects": _describe_objects(facts["objects"]),
        "Programs": _first_few(
            [f"{printable(name)} ({_plural(count, 'trace')})" for name, count in facts["programs"].items()]
        ),
        "Skipped": describe_skipped(skipped) or ["nothing"],
    }
    return [
        f"{'' if index else title:<14} {value}"
        for title, values in rows.items()
        for index, value in enumerate(values)
        if value
    ]
