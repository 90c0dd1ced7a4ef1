"""When a recording's attacks ran, from a JSON file beside it: LID-DS's `NAME.json`, or `NAME.times.json`."""

import re
import sys
from dataclasses import replace
from os.path import isfile
from pathlib import Path

import numpy as np
from pydantic import AliasPath, BaseModel, Field, TypeAdapter, ValidationError

from tracecrf.errors import TracecrfError
from tracecrf.readers.files.unpacking import Stream, Unpacker
from tracecrf.traces import Skipped, Traces

_LARGEST_FILE = 1 << 24


class _Attack(BaseModel, allow_inf_nan=False):
    start: float
    end: float


class _Exploit(BaseModel):
    start: float = Field(validation_alias="absolute")


class _LidDs(BaseModel):
    exploits: list[_Exploit] = Field(validation_alias=AliasPath("time", "exploit"))


def files_beside(recording: str) -> list[str]:
    """Where its times may be, in a folder or in an archive."""
    stem = re.sub(r"\.[^./]+(\.(gz|bz2|xz|zst))?$", "", recording)
    return [name for name in (f"{stem}.times.json", f"{stem}.json") if name != recording]


def find_attack_times(traces: Traces) -> dict[str, list[_Attack]]:
    """By the path of the file that has them."""
    passed_over = {skipped.path for skipped in traces.skipped if not skipped.count}
    recordings = [source.path for source in traces.sources if source.capture]
    beside = {name for path in recordings for name in files_beside(path)}
    wanted = (beside & passed_over) | set(filter(isfile, beside))
    found: dict[str, list[_Attack]] = {}

    def read(stream: Stream) -> None:
        if stream.path in wanted and (attacks := _parse(stream.path, stream.peek(_LARGEST_FILE))):
            found[stream.path] = attacks

    for file in {next(filter(isfile, [name, *map(str, Path(name).parents)])) for name in wanted}:
        Unpacker(file, read, lambda error: None).run()
    return found


def _parse(path: str, content: bytes) -> list[_Attack]:
    content = content.removeprefix(b"\xef\xbb\xbf")
    try:
        if path.endswith(".times.json"):
            return TypeAdapter(list[_Attack]).validate_json(content)
        exploits = _LidDs.model_validate_json(content).exploits
        return [_Attack(start=exploit.start, end=sys.float_info.max) for exploit in exploits]
    except ValidationError as error:
        if not path.endswith(".times.json"):  # Any other JSON file may have that name.
            return []
        fault = error.errors()[0]
        raise TracecrfError(
            f'{path} must list the attacks in seconds, as in [{{"start": 10.5, "end": 12}}]. '
            f"{fault['msg']}, at /{'/'.join(map(str, fault['loc']))}"
        ) from error


def tagged_by_time(traces: Traces, attack_times: dict[str, list[_Attack]]) -> Traces:
    """Every call that a recording has during one of its attacks is intrusive."""
    tags = np.full(len(traces.calls), -1, np.int8) if traces.tags is None else traces.tags.copy()
    times = np.full(len(tags), np.nan) if traces.times is None else traces.times
    skipped = [each for each in traces.skipped if each.path not in attack_times]
    files = [next(filter(attack_times.get, files_beside(source.path)), "") for source in traces.sources]
    matched = set()
    for trace, source in enumerate(traces.source_ids.tolist()):
        if file := files[source]:
            calls = slice(*traces.offsets[trace : trace + 2])
            during = [
                (each.start <= times[calls]) & (times[calls] <= each.end) for each in attack_times[file]
            ]
            tags[calls] = np.any(during, axis=0)
            if tags[calls].any():
                matched.add(file)
    reason = "no call of its recording lies within these times, so they are not used"
    skipped += [Skipped(file, reason, 0) for file in sorted(attack_times.keys() - matched)]
    return replace(traces, tags=tags, skipped=tuple(skipped))
