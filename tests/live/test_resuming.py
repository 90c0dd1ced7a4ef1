"""A restart goes on where it stopped: no alert is repeated, and none is lost."""

import gzip
import os
import shutil
import signal
import stat
from contextlib import closing
from dataclasses import replace
from itertools import count, pairwise
from pathlib import Path
from threading import Event

import numpy as np
import pytest
from examples import ATTACK, TRACECRF, fit, fitted, labelled, normal_calls, strace_log
from services import SHELL, opens, service_log
from tracing import started
from watching import json_lines, run_watch

from tracecrf.capture.chunks import IDLE, NEW_FILE, Gap
from tracecrf.live.feeds import from_file
from tracecrf.live.following import RESUMED, Follower
from tracecrf.readers.calls import TABLES

CALM = normal_calls(np.random.default_rng(0), 100)


class Log:
    """Its clock ticks at each write, beside an old part that is none of our business."""

    def __init__(self, folder):
        self.path, self.bookmarks, self.clock = folder / "app.log", [], count(4e9, 10)
        self.write("old\n")
        self.rotate()
        self.write("")

    def part(self, suffix):
        return Path(f"{self.path}{suffix}")

    def write(self, text, mode="a"):
        with self.path.open(mode) as file:
            file.write(text)
        os.utime(self.path, (now := next(self.clock), now))

    def rotate(self, copy=False, pack=False):
        for number in range(30, 0, -1):
            for packing in ("", ".gz"):
                if (part := self.part(f".{number}{packing}")).exists():
                    part.rename(self.part(f".{number + 1}{packing}"))
        (shutil.copy2 if copy else os.rename)(self.path, self.part(".1"))
        self.write("", "w")
        if pack:
            self.part(".1.gz").write_bytes(gzip.compress(self.part(".1").read_bytes()))
            shutil.copystat(self.part(".1"), self.part(".1.gz"))
            self.part(".1").unlink()

    def run(self, chunks=None):
        """What is read again and what is new, with | where a file starts and ? for a gap."""
        signs, text, follower = {NEW_FILE: "|", RESUMED: ">"}, "", Follower(self.path)
        follower.resume_after(self.bookmarks)
        with closing(follower.chunks(Event())) as feed:
            for chunk in iter(feed.__next__, IDLE):
                text += "?" if isinstance(chunk, Gap) else signs.get(chunk) or chunk.decode()
                if ">" in text and chunks is not None and (chunks := chunks - 1) < 0:
                    break
        self.bookmarks = follower.bookmarks or self.bookmarks
        return text


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("copy", [False, True])
def test_rotations_while_we_were_down_are_read_once_and_in_order(log, copy, pack):
    log.write("one\ntw")
    assert log.run() == ">one\ntw"
    for text in ("o\n", "three\n"):
        log.write(text)
        log.rotate(copy, pack)
    log.write("four\n")
    assert log.run() == "one\ntw>o\n|three\n|four\n"
    assert log.run() == "one\ntwo\n|three\n|four\n>"


@pytest.mark.parametrize("seed", range(40))
def test_every_line_is_new_once_wherever_runs_are_cut_short(log, seed):
    generator, written, new = np.random.default_rng(seed), "", ""
    copy = bool(seed % 2)
    log.run()
    for step, action in enumerate(generator.integers(5, size=25)):
        if action < 2:
            log.write(line := f"line {step}\n")
            written += line
        elif action == 2:
            log.rotate(copy, pack=bool(generator.integers(2)))
        else:
            new += log.run(generator.integers(4)).partition(">")[2]
    assert (new + log.run().partition(">")[2]).replace("|", "") == written


def test_a_new_file_with_the_same_text_is_new(log):
    log.write("same\n")
    log.run()
    log.rotate()
    log.write("same\n")
    assert log.run() == "same\n>|same\n"


def test_a_truncation_while_we_were_down_is_a_gap_once(log):
    log.write("one\n")
    log.run()
    log.write("cut and longer\n", "w")
    assert (log.run(), log.run()) == (">?|cut and longer\n", "cut and longer\n>")


def test_parts_after_one_that_is_gone_are_still_read(log):
    log.write("one\n")
    log.run()
    for text in ("two\n", "three\n"):
        log.rotate()
        log.write(text)
    log.part(".2").unlink()
    assert log.run() == ">?|two\n|three\n"


class Killed(BaseException):
    pass


def up_to_its_end(log):
    feed = from_file(str(log.path))

    def chunks():
        with closing(feed.chunks):
            for chunk in feed.chunks:
                yield chunk
                if chunk is IDLE:
                    signal.raise_signal(signal.SIGTERM)

    return replace(feed, chunks=chunks())


@pytest.fixture
def run(log, stide, tmp_path):
    """Watches the log up to its end, and gives the status and the new alerts' processes."""

    def run(detector=stide, **options):
        options = {"output": tmp_path / "alerts", "state": tmp_path / "state", "as_json": True, **options}
        before = len(json_lines(tmp_path / "alerts"))
        status = run_watch(detector, up_to_its_end(log), **options)
        return status, [
            alert["output_fields"]["proc.pid"] for alert in json_lines(tmp_path / "alerts")[before:]
        ]

    return run


def calls_of(pid, calls, exits=True):
    return strace_log([calls], exits).replace("100 1700", f"{pid} 1700")


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("cut", [0.3, 0.5, 0.51, 0.9])
def test_an_episode_alerts_once_wherever_the_restart_falls(log, run, tmp_path, cut, rotated):
    text = calls_of(7, CALM + ATTACK + CALM)
    at = int(cut * len(text))
    log.write(text[: (line_end := text.rindex("\n", 0, at) + 1)])
    run(verdicts=tmp_path / "verdicts")
    if rotated:
        log.rotate(pack=True)
    for part in (text[line_end:at], text[at:], ""):
        log.write(part)
        status, _ = run(verdicts=tmp_path / "verdicts")
    [alert] = json_lines(tmp_path / "alerts")
    assert (status, alert["output_fields"]["tracecrf.call"] - len(CALM) in range(len(ATTACK))) == (1, True)
    verdicts = json_lines(tmp_path / "verdicts")
    assert (len(verdicts), verdicts[-1]["calls"]) == (3, 2 * len(CALM) + len(ATTACK))


def test_an_alert_that_a_stop_brought_forward_is_not_repeated(log, run, tmp_path):
    fitted("knn").save(knn := tmp_path / "knn")
    log.write(calls_of(7, ATTACK, exits=False))
    assert [run(knn), run(knn)] == [(1, [7]), (1, [])]
    log.write(calls_of(7, ["dup2"]))
    assert run(knn) == (1, [])
    log.write(calls_of(7, ATTACK, exits=False))
    assert run(knn) == (1, [7])
    log.write(calls_of(7, ATTACK[1:]), "w")
    assert run(knn) == (1, [None, 7])


@pytest.mark.parametrize("step", range(5))
def test_a_kill_at_any_step_neither_loses_nor_repeats_a_line(log, run, tmp_path, monkeypatch, step):
    steps = count()

    def mortal(method):
        def call(*arguments):
            if next(steps) >= step:
                raise Killed
            return method(*arguments)

        return call

    run()
    log.write(calls_of(7, ATTACK) + calls_of(8, CALM))
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", mortal(os.replace))
        patch.setattr(os, "write", mortal(os.write))
        with pytest.raises(Killed):
            run(verdicts=tmp_path / "verdicts")
    run(verdicts=tmp_path / "verdicts")
    assert [len(json_lines(tmp_path / name)) for name in ("alerts", "verdicts")] == [1, 2]


def test_an_alert_that_could_not_be_written_is_owed_to_the_next_run(log, run):
    log.write(calls_of(7, ATTACK))
    assert [run(output=Path("/dev/full")), run(), run()] == [(2, []), (1, [7]), (1, [])]


def test_damage_is_told_once_and_stays_no_all_clear(log, run):
    log.write(calls_of(7, CALM) + "8 1700000001.000000 wri\0\0\n" + calls_of(8, CALM))
    assert [run(), run()] == [(2, [None]), (2, [])]


def test_what_a_detector_could_not_judge_is_not_passed_over(log, run, tmp_path):
    fit(labelled([[3, 4, 5]], [[11, 11]]), "nb", 1).save(tmp_path / "numbers")
    log.write(calls_of(7, ATTACK))
    assert [run(tmp_path / "numbers"), run()] == [(2, [None]), (1, [7])]


def test_an_alert_file_gets_no_alert_twice_unless_it_is_begun_afresh(log, run, stide, tmp_path):
    log.write(calls_of(7, ATTACK))
    assert [run(state=None), run(state=None)] == [(1, [7]), (1, [])]
    assert run(Path(shutil.copy(stide, tmp_path / "other")), state=None) == (1, [7])
    for afresh in ((tmp_path / "alerts").unlink, lambda: (tmp_path / "alerts").write_text("")):
        afresh()
        assert run(state=None) == (1, [7])
    log.write(calls_of(8, CALM), "w")
    assert run(state=None) == (0, [])


def test_without_a_file_for_alerts_or_state_every_run_says_all(log, stide, capfd):
    log.write(calls_of(7, ATTACK))
    for _ in range(2):
        assert run_watch(stide, up_to_its_end(log)) == 1
        assert capfd.readouterr().out.count("\n") == 1


def test_new_files_are_private(log, run, tmp_path):
    usual = os.umask(0)
    try:
        run(verdicts=tmp_path / "verdicts")
    finally:
        os.umask(usual)
    assert {stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("alerts", "verdicts", "state")} == {
        0o600
    }


@pytest.mark.parametrize("option", ["--state", "--output"])
def test_two_watchers_cannot_share_a_place(log, command, stide, tmp_path, option):
    log.write(calls_of(7, ATTACK))
    arguments = ["watch", stide, log.path, option, tmp_path / "file", "--status", 0.01]
    with started(TRACECRF, *arguments) as first:
        assert "status of" in first.stderr.readline()
        status, _, messages = command(*arguments)
        first.terminate()
        first.communicate()
    assert (status, "another watch" in messages) == (2, True)


def test_a_damaged_state_is_said_and_loses_no_alert(log, run, tmp_path, capfd):
    run()
    (tmp_path / "state").write_bytes((tmp_path / "state").read_bytes()[:40])
    log.write(calls_of(7, ATTACK))
    assert (run(), "is damaged" in capfd.readouterr().err) == ((1, [7]), True)


def test_a_state_that_does_not_fit_is_refused(log, run, command, stide, tmp_path, monkeypatch):
    run()
    monkeypatch.chdir(tmp_path)
    Path("notes").write_text("mine")
    for arguments, message in [
        (["notes", "--state", "state"], "its own --state"),
        (["app.log", "--state", "notes"], "will not replace"),
        (["app.log", "--state", "app.log"], "also an input"),
        (["app.log", "--state", "new", "--output", "new"], "a file of its own"),
        (["app.log", "--state", "no/state"], "no folder"),
        (["-", "--state", "new"], "no other input"),
    ]:
        status, _, messages = command("watch", stide, *arguments)
        assert (status, message in messages) == (2, True)
    assert Path("notes").read_text() == "mine"


def test_a_process_keeps_its_program_folder_and_incident_across_restarts(log, run, web, tmp_path):
    intrusions = ['chdir("/etc") = 0'], SHELL, opens("shadow")
    lines = service_log("web", 5, *intrusions).splitlines(keepends=True)
    log.write("".join(lines))
    run(web, output=tmp_path / "unbroken", state=tmp_path / "other")
    log.write("", "w")
    shell, shadow = (next(at for at, line in enumerate(lines) if name in line) for name in ("/id", "shadow"))
    for first, last in pairwise([0, 50, shell, shell + 3, shadow, len(lines)]):
        log.write("".join(lines[first:last]))
        run(web)
        log.rotate()
    expected, found = (
        [alert["output_fields"] for alert in json_lines(tmp_path / name)] for name in ("unbroken", "alerts")
    )
    # A restart may split an incident's objects among more alerts, and still names each once.
    named = [
        sorted(name for one in alerts for name in one["tracecrf.objects"]) for alerts in (expected, found)
    ]
    assert named[0] == named[1]
    who = [[one[key] for key in ("fd.name", "proc.exepath", "proc.pname")] for one in found]
    assert ["/bin/sh", "/bin/sh", "web"] in who
    assert who[-1] == ["/etc/shadow", "/usr/sbin/web", None]


@pytest.mark.parametrize("cut", [-200, 4, 30, 200])
def test_audit_records_that_were_held_for_their_order_alert_once(log, run, tmp_path, cut):
    lines = [
        f"type=SYSCALL msg=audit({1.7e9 + at / 1000:.3f}:{at}): arch=c000003e "
        f"syscall={TABLES.get(call, 'x86_64')} success=yes exit=0 ppid=1 pid=7\n"
        for at, call in enumerate(CALM + ATTACK + CALM, 1)
    ]
    for part in (lines[: len(CALM) + cut], lines[len(CALM) + cut :]):
        log.write("".join(part))
        run()
    assert [alert["output_fields"]["proc.pid"] for alert in json_lines(tmp_path / "alerts")] == [7]
