"""The text of `perf trace`.

    MILLISECONDS (DURATION ms): [NAME/THREAD] call(arguments) = result [ERROR]

Another thread may split a call into `call(arguments) ...` and `... [continued]: call()) = result`.
"""

import re
from collections.abc import Iterator

from tracecrf.readers.objects import FORKS
from tracecrf.readers.pipeline import events as ev
from tracecrf.readers.pipeline.records import Record, RecordParser

PREFIX = r"(?:(?P<time>\d{1,12}[.,]\d+)|\?) +\( *(?:\d+[.,]\d+ ms *|\? +)?\):"
EVENT = re.compile(
    PREFIX
    + r" +(?:.{0,20}?/(?P<thread>\d{1,9}) +)??(?P<continued>\.\.\. \[continued\]: )?(?P<call>[\w:]+)\(",
    re.ASCII | re.IGNORECASE,
)
# Where the result is the PID of a process that perf does not know, it prints none.
RESULT_VALUE = re.compile(r".* =(?: (?P<value>\?|-?\d\w*)(?: (?P<error>E[A-Z0-9_]+))?|$)", re.ASCII)
LOST = re.compile(r"LOST \d+ events!")
RUINED = re.compile(r"[\x00-\x06]| ms\):|\( +\):|^\d+\.\d+( +\(|$)")


class PerfTrace(RecordParser):
    kind = "perf"
    is_recording = True

    @staticmethod
    def recognises(line: bytes) -> bool:
        text = line.decode("latin-1")
        return bool(EVENT.match(text) or LOST.fullmatch(text))

    def records(self, line: str) -> Iterator[Record]:
        if not (event := EVENT.match(line)):
            reason = ev.DROPPED if LOST.search(line) else ev.DAMAGED if RUINED.search(line) else ev.OUTPUT
            yield Record(action=reason)
            return
        thread, call = int(event["thread"] or 0), event["call"].lower()
        if ":" in call or call in ("majfault", "minfault"):  # A tracepoint, as GROUP:NAME.
            return
        seconds = float(event["time"].replace(",", ".")) / 1000 if event["time"] else None
        if line.endswith(" ..."):
            yield Record(thread, call, "", seconds, ev.BEGUN)
        elif result := RESULT_VALUE.match(line):
            action = ev.RESULT if event["continued"] else ev.CALLED
            yield Record(thread, call, result["error"] or "", seconds, action)
            if call in ("exit", "exit_group"):
                yield Record(thread, action=ev.ENDED)
            # perf names no threads only where it follows none but the first.
            if call in FORKS and not thread and not (result["value"] or "").startswith(("0", "-", "?")):
                yield Record(action=ev.UNFOLLOWED)
        else:
            yield Record(action=ev.DAMAGED)
