import json
import subprocess
from dataclasses import replace

import pytest
from examples import ATTACK, TRACECRF, fit, fitted, labelled, strace_log

from tracecrf import Detector, TracecrfError, Traces, read_traces
from tracecrf.detection import scanning
from tracecrf.traces import Source


def test_json_gives_the_worst_first_with_the_lines_of_its_span(command, detector, attack_log, calls):
    status, output, _ = command("scan", detector, attack_log, "--json")
    worst, normal = findings = [json.loads(line) for line in output.splitlines()]
    assert status == 1
    assert findings[::-1] == Detector.load(detector).scan(read_traces(attack_log))
    assert (normal["verdict"], normal["spans"], normal["calls"]) == ("normal", [], len(calls[0]))
    assert (worst["trace"], worst["verdict"]) == (f"{attack_log}:101", "intrusion")
    [span], start = worst["spans"], calls[1].index("socket")
    assert start - 1 <= span["first_call"] <= start
    assert span["last_call"] - start in range(len(ATTACK) - 1, len(ATTACK) + 4)
    line = attack_log.read_text().splitlines()[span["first_line"] - 1]
    assert line.startswith(f"101 {span['first_time']:.6f} {calls[1][span['first_call']]}(")
    assert span["ngrams"][0]["ngram"] in " ".join(ATTACK)
    assert "secret" not in output


def test_a_normal_log_exits_with_0(command, detector, tmp_path, calls):
    (tmp_path / "normal.log").write_text(strace_log(calls[:1]))
    (tmp_path / "README.md").write_text("Some notes.\n")
    status, output, messages = command("scan", detector, tmp_path)
    assert (status, output.splitlines()[1].split()[0]) == (0, "normal")
    assert "0 of 1 traces flagged" in messages


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "other.log"),
        (b"\x1f\x8b\x08 broken", "other.log"),
        (b"7 read(3) = 0\n7 write(3, ", "cut"),
        (b"7 3\n7 4\n7 5\n", "--architecture"),
        (b"7 mmap2(0) = 0\n7 fstat64(3) = 0\n", "another architecture"),
        (b"7 ptrace(0) = 0\n", "never seen most of its calls"),
        (None, "other.log"),
    ],
)
def test_bad_input_exits_with_2_and_the_rest_is_reported(
    command, tmp_path, attack_log, calls, content, reason
):
    unguarded = {"new_call": 0}  # Or an unknown call would be an intrusion itself.
    fit(labelled([["arch_prctl", "newfstatat", *calls[0]]], [calls[1]]), options=unguarded).save(
        tmp_path / "detector"
    )
    if content is not None:
        (tmp_path / "other.log").write_bytes(content)
    status, output, messages = command("scan", tmp_path / "detector", attack_log, tmp_path / "other.log")
    assert status == 2
    assert reason in messages
    assert output.splitlines()[1].startswith("intrusion")


def test_python_refuses_what_the_command_refuses():
    numbers = fit(labelled([[3, 4, 5]], [[11, 11]]), "nb", 1)
    with pytest.raises(TracecrfError, match="names, and the detector knows bare numbers"):
        numbers.score(Traces.from_calls([["read"]]))
    traces = replace(Traces.from_calls([["read"]]), sources=(Source("a.log", "audit", None, ("arm64",)),))
    with pytest.raises(TracecrfError, match="arm64, and the detector was trained on x86_64"):
        replace(fitted("nb"), architectures=("x86_64",)).scan(traces)


def test_a_crash_exits_with_2(command, detector, attack_log, monkeypatch):
    monkeypatch.setattr(scanning, "read_traces", lambda *_, **__: 1 / 0)
    assert command("scan", detector, attack_log)[0] == 2


def test_names_stay_text(command, detector, attack_log, tmp_path):
    path = attack_log.rename(tmp_path / "<script>\x1b[2J\n&.log")
    assert "<script>\\x1b[2J\\n&.log:101" in command("scan", detector, path)[1]
    assert command("scan", detector, path, "--html", tmp_path / "page.html")[0] == 1
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;\\x1b[2J\\n&amp;.log:101" in page
    assert "<script" not in page
    assert page.count("<svg") == 1


def test_a_closed_output_keeps_the_status_and_a_full_disk_is_an_error(detector, tmp_path, calls):
    (tmp_path / "many.log").write_text(strace_log([ATTACK] * 1000))
    scan = f"{TRACECRF} scan {detector} {tmp_path}/many.log --json"
    script = f"set -o pipefail; {scan} | head -1; echo $?; {scan} >/dev/full; echo $?"
    script += f"; {scan} >&-; echo $?; {scan} >/dev/null 2>&-; echo $?"
    result = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert result.stdout.splitlines()[1:] == ["1", "2", "1", "1"]
    assert "Traceback" not in result.stderr


def test_spans_quote_the_windows_that_were_scored(calls):
    padded = [call for next_call in calls[1] for call in ["futex", "futex", "futex", next_call]]
    plain, found = fitted("stide").scan(Traces.from_calls([calls[1], padded]))
    [span], [expected] = found["spans"], plain["spans"]
    assert span["ngrams"] == expected["ngrams"]


def test_a_quoted_window_crosses_no_gap(calls):
    [found] = fitted("stide").scan(Traces.from_calls([[*calls[0], "-1", *ATTACK]]))
    assert not any("-1" in item["ngram"] for span in found["spans"] for item in span["ngrams"])
