"""Status 0 means that every call was read and judged, and anything less is an alert at once."""

import re
import time

import numpy as np
import pytest
from examples import ATTACK, fit, fitted, labelled, normal_calls, strace_log
from watching import json_lines, replay, watch_chunks

from tracecrf.capture.chunks import NEW_FILE, Gap

CALM = normal_calls(np.random.default_rng(0))
NORMAL, ATTACKED = (strace_log([calls]).encode() for calls in (CALM, CALM + ATTACK))
DAMAGE = b"100 1700000001.000000 wri\x00\x00\n"
OLD_PROCESS = b"7 1.0 mmap2(0) = 0\n7 1.0 fstat64(3) = 0\n7 1.0 +++ exited with 0 +++\n"


def rules(alerts):
    return ["intrusion" if alert["rule"].startswith("Intrusive") else "gap" for alert in alerts]


@pytest.fixture
def nb(tmp_path):
    fitted("nb").save(tmp_path / "nb")
    return tmp_path / "nb"


def test_damage_is_an_alert_before_the_next_input(stide, tmp_path, capfd):
    def chunks(stop):
        for count in (1, 2):
            yield NORMAL + DAMAGE + NORMAL
            assert rules(json_lines(tmp_path / "alerts")) == ["gap"] * count
            assert "damaged" in capfd.readouterr().err
            time.sleep(1.1)
        yield ATTACKED
        stop.set()

    status, alerts, _ = watch_chunks(stide, chunks, tmp_path)
    assert (status, rules(alerts)) == (2, ["gap", "gap", "intrusion"])
    assert alerts[0]["output_fields"].keys() == alerts[2]["output_fields"].keys()


def test_steady_damage_is_no_flood_of_alerts(stide, tmp_path):
    start = time.monotonic()
    _, alerts, _ = watch_chunks(stide, lambda _: (NORMAL + DAMAGE + NORMAL for _ in range(50)), tmp_path)
    assert len(alerts) <= 2 + time.monotonic() - start
    assert sum(int(re.search(r"(\d+) more", alert["output"])[1]) for alert in alerts[1:]) == 49


@pytest.mark.parametrize(
    ("text", "certain", "status"),
    [(NORMAL, False, 2), (ATTACKED, False, 1), (ATTACKED, True, 2)],
    ids=range(3),
)
def test_a_gap_in_the_feed_is_no_all_clear(stide, tmp_path, text, certain, status):
    found, alerts, _ = watch_chunks(stide, lambda _: (c for c in [Gap("a part", certain), text]), tmp_path)
    assert (found, alerts[0]["output"].endswith("calls not judged: a part")) == (status, True)


def test_a_stop_in_the_middle_of_a_line_is_no_damage(stide, tmp_path):
    def chunks(stop):
        yield NORMAL + b"100 1700000001.000000 wri"
        stop.set()

    assert watch_chunks(stide, chunks, tmp_path)[:2] == (0, [])


def test_watching_goes_on_after_input_that_the_reader_refuses(stide, tmp_path):
    chunks = [NORMAL, *[b"x" * (1 << 20)] * 65, NEW_FILE, ATTACKED]
    status, alerts, verdicts = watch_chunks(stide, lambda _: (chunk for chunk in chunks), tmp_path)
    assert (status, rules(alerts)[0], rules(alerts)[-1]) == (2, "gap", "intrusion")
    assert [verdict["verdict"] for verdict in verdicts] == ["normal", "intrusion"]


@pytest.mark.parametrize("rest", [[], [strace_log([["arch_prctl", "newfstatat", *CALM]]).encode()]], ids=len)
def test_a_32_bit_process_that_comes_first_is_treated_as_scan_treats_it(command, tmp_path, rest):
    detector, normal = tmp_path / "detector", ["arch_prctl", "newfstatat", *CALM]
    fit(labelled([normal], [ATTACK]), "nb").save(detector)
    chunks = [b"".join(b"7 1.0 %s() = 0\n" % call.encode() for call in CALM) + OLD_PROCESS, *rest]
    (tmp_path / "log").write_bytes(b"".join(chunks))
    expected, output, _ = command("scan", detector, tmp_path / "log", "--json")
    status, _, verdicts = watch_chunks(detector, lambda _: (chunk for chunk in chunks), tmp_path)
    assert (status, len(verdicts)) == (expected, len(output.splitlines())) == ((0, 2) if rest else (2, 0))


@pytest.mark.parametrize(
    ("thread", "status"),
    [
        (["futex"], 0),
        (["restart_syscall", *["futex", "madvise"] * 200], 0),
        (["futex", "futex", "ptrace"], 2),
    ],
)
def test_an_unknown_thread_is_no_all_clear_unless_it_is_idle(command, nb, tmp_path, thread, status):
    (tmp_path / "log").write_text(text := strace_log([CALM, thread]))
    assert command("scan", nb, tmp_path / "log")[0] == status
    found, alerts, _ = replay(nb, text, tmp_path)
    assert (found, [alert["output_fields"]["proc.pid"] for alert in alerts]) == (
        status,
        [101] if status else [],
    )


def test_a_process_of_unknown_calls_is_an_alert_while_it_runs(nb, tmp_path):
    def chunks(stop):
        yield from [b"7 ptrace(0) = 0\n" * 200] * 4
        [alert] = json_lines(tmp_path / "alerts")
        assert "never seen most of its calls so far" in alert["output"]

    assert watch_chunks(nb, chunks, tmp_path)[0] == 2


def test_a_crash_is_an_alert(stide, tmp_path):
    with pytest.raises(ZeroDivisionError):
        watch_chunks(stide, lambda _: (1 / 0 for _ in "x"), tmp_path)
    assert rules(json_lines(tmp_path / "alerts")) == ["gap"]
