"""sysdig, perf trace and Tracee."""

import json
import random

import pytest

from tracecrf.readers.streaming import StreamReader


def sysdig(*events, thread="job (6)"):
    return "".join(
        f"{number} 10:00:00.{number:09} 0 {thread} {event}\n" for number, event in enumerate(events, 10)
    )


@pytest.mark.parametrize("seed", range(8))
def test_a_call_counts_once_whichever_halves_the_filter_keeps(seed, engine, read):
    chance = random.Random(seed)
    kept = {call: chance.choice([">", "<", "><"]) for call in ("openat", "read", "close", "execve")}
    calls = ["openat", *chance.choices(sorted(kept), k=40)]
    halves = [(direction, call) for call in calls for direction in kept[call]]
    objects = [
        json.dumps({"evt.dir": direction, "evt.type": call, "thread.tid": 6}) for direction, call in halves
    ]
    assert read(sysdig(*map(" ".join, halves)))[0] == read("\n".join(objects))[0] == calls


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (sysdig("> read", "< read res=1", thread="host (host) job (6:<NA>)"), "6: read"),
        (sysdig("read res=1", thread="shop (123456789012) sync (6:1)"), "6: read"),
        (sysdig("> <unknown>", "< <unknown>"), "6: <unknown>"),
        (sysdig("< clone res=0", "> read", "< read res=-11(EAGAIN)"), "6: read!EAGAIN"),
        (sysdig("> read", "< read res=9 data=\nGET / HTTP/1.1\n\n200 OK", "> close"), "6: read close"),
        (sysdig("> read", "< read res=2 data=\n\t0x0000: 6162 ab", "> close"), "6: read close"),
        (sysdig("> read", "< read res=9 data=\n1 job (6) > exit_group", "> close"), "6: read close"),
        (sysdig("> read") + "^C\nDriver Events:7\nDriver Drops:0\nElapsed time: 1.0\n", "6: read"),
    ],
)
def test_sysdigs_options(text, expected, engine, read, spell, losses):
    traces = read(text)
    assert (spell(traces), losses(traces)) == ([expected], [])


@pytest.mark.parametrize(
    "text",
    [
        sysdig("> read", "> drop ratio=128"),
        sysdig("read res=1", "drop ratio=2"),
        sysdig("> read") + "Driver Drops:12\n",
        '{"evt.type":"read","evt.dir":">","thread.tid":6}\n{"evt.type":"drop","evt.dir":">","thread.tid":6}\n',
        "  0.1 ( 0.004 ms): job/6 read(fd: 3) = 0\nLOST 2177 events!\n",
        "  0.1 ( 0.004 ms): read(fd: 3) = 0\n  0.2 ( 0.004 ms): vfork() = 7\n",
        '{"eventName":"read","hostThreadId":6}\n{"level":"warn","ts":1.5,"msg":"Lost 12 events"}\n',
        "6 read(3) = 0\nstrace: attach: ptrace(PTRACE_SEIZE, 7): Operation not permitted\n",
        "6 read(3) = 0\n6 clone(child_stack=NULL, flags=CLONE_UNTRACED|SIGCHLD) = 7\n",
    ],
)
def test_a_log_that_says_calls_are_missing_is_a_loss(text, engine, read, losses):
    reader = StreamReader("live")
    reader.feed(text.encode())
    reader.flush()
    assert losses(read(text)) == losses(reader) == [(2,)]


def test_perfs_times_summary_and_the_programs_output(logs, read, losses):
    summary = "\n Summary of events:\n\n job (70), 8 events, 97.4%\n\n   openat  1  1  0.013  0.013  0.00%\n"
    traces = read("job: SECRET is missing\n" + (logs / "perf.trace").read_text() + summary)
    assert (len(traces.calls), traces.times[0], losses(traces)) == (7, 0.000282, [])
