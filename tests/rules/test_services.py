"""Detectors that know programs and their objects, as `scan`, `watch` and `accept` use them."""

import json
import re
import stat
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
from examples import fitted, labelled, synthetic
from services import (
    DATE,
    INTRUSIONS,
    MISSING,
    SHELL,
    connects,
    fit_logs,
    normal_logs,
    opens,
    read_logs,
    service_log,
    spawns,
    writes,
)

import tracecrf
from tracecrf import Detector, TracecrfError, Traces
from tracecrf.detection.accepting import accepted
from tracecrf.detection.monitor import Monitor
from tracecrf.detection.wording import describe_evidence, strongest_span
from tracecrf.readers.streaming import StreamReader
from tracecrf.training.fitting import Fitter


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """One detector for two services."""
    folder = tmp_path_factory.mktemp("both")
    fit_logs(folder, normal_logs("web", "store")).save(folder / "detector")
    return folder / "detector"


@pytest.fixture
def watch(command, monkeypatch, tmp_path):
    def run(detector, log, *options):
        (tmp_path / "fed").write_text(log)
        with (tmp_path / "fed").open() as fed:
            monkeypatch.setattr(sys, "stdin", fed)
            status, output, _ = command("watch", detector, "-", *options)
        return status, output.splitlines()

    return run


def flags(detector, folder, *logs, arguments=True):
    return [bool((detector.score(read_logs(folder, log, arguments=arguments)) > 0).any()) for log in logs]


def test_new_runs_with_new_temporary_names_raise_nothing(both, watch):
    retries = opens("/srv/www/favicon.ico", result=MISSING) * 100
    for log in (
        service_log("web", 5, retries, ["lseek(3, 0, SEEK_SET) = 0"], requests=1500),
        service_log("store", 6, requests=3000),
    ):
        assert watch(both, log) == (0, [])


@pytest.mark.parametrize("text", INTRUSIONS)
def test_an_intrusion_is_one_alert_that_says_who_did_what(text, both, watch, tmp_path):
    calls, priority = INTRUSIONS[text]
    status, lines = watch(both, log := service_log("web", 7, calls), "--json")
    [alert] = map(json.loads, lines)
    assert (status, alert["priority"], text in alert["output"]) == (1, priority, True)
    findings = Detector.load(both).scan(read_logs(tmp_path, log))
    reasons = [reason for found in findings for span in found["spans"] for reason in span["reasons"]]
    assert any(reason["text"].startswith(text) for reason in reasons)
    assert describe_evidence(strongest_span(findings[calls is SHELL])).startswith(text)


def test_an_alert_has_falcos_fields_and_a_later_shell_is_another_incident(both, watch):
    first, second = (
        json.loads(line)["output_fields"]
        for line in watch(both, service_log("web", 7, SHELL, SHELL), "--json")[1]
    )
    wanted = {
        "proc.exepath": "/bin/sh",
        "proc.name": "sh",
        "proc.pname": "web",
        "proc.pid": 101,
        "proc.ppid": 100,
    }
    assert first.items() >= (wanted | {"fd.name": "/bin/sh", "evt.type": "execve"}).items()
    assert first["tracecrf.objects"] == ["/bin/sh", "/usr/bin/id", "/bin/uname", "/etc/passwd"]
    assert first["tracecrf.incident"] != second["tracecrf.incident"]


def test_scan_and_watch_agree_however_the_log_is_cut(both, tmp_path):
    log = service_log(
        "web", 8, *(calls for calls, _ in INTRUSIONS.values()), ["chroot(0) = 0", "kill(1, 9) = 0"] * 40
    )
    detector, generator = Detector.load(both), np.random.default_rng(0)
    expected = dict(zip((traces := read_logs(tmp_path, log)).processes, detector.score(traces), strict=True))
    seen = set()
    for cuts in (0, 7, 400):
        reader, monitor, scores, alerts = StreamReader("log", format="strace"), Monitor(detector), {}, []
        bounds = [0, *np.sort(generator.integers(len(log), size=cuts)).tolist(), len(log)]
        for start, stop in [*pairwise(bounds), (0, 0)]:
            piece = reader.feed(log[start:stop].encode()) if stop else reader.close()
            alerts += monitor.advance(piece.traces, piece.ids).alerts if len(piece.traces) else []
            ended = monitor.end(piece.ended.tolist())
            scores, alerts = (
                scores | dict(zip(ended.processes, ended.scores, strict=True)),
                alerts + ended.alerts,
            )
        assert scores == pytest.approx(expected)
        seen.add(len({alert.incident for alert in alerts}))
    assert seen == {len(INTRUSIONS) + 1}


def test_only_the_best_reason_is_raised_when_a_parents_calls_come_first(both, monkeypatch):
    monkeypatch.setattr("tracecrf.detection.incidents.monotonic", lambda: 0.0)
    before, call, after = service_log("web", 7, ["setuid(0) = 0", *SHELL]).partition("dup2(6, 1) = 1\n")
    reader, monitor = StreamReader("log", format="strace"), Monitor(Detector.load(both))
    for text in (before + call, after):
        piece = reader.feed(text.encode())
        assert (monitor.advance(piece.traces, piece.ids).alerts, monitor.holding) == ([], True)
    assert [alert.reason.kind for alert in monitor.release(everything=True)] == ["run"]


@pytest.mark.parametrize("model", ["crf", "stide"])
@pytest.mark.parametrize("arguments", [True, False])
def test_more_normal_data_excuses_what_it_shows_and_nothing_else(model, arguments, tmp_path):
    logs = [*normal_logs("web", "store"), service_log("web", 3, DATE)]
    detector = fit_logs(tmp_path, logs, model, arguments)
    # Without arguments, only a shell whose calls differ from those of date can be told from it.
    other = spawns(
        "/bin/sh",
        *spawns("/usr/bin/id", *[f"{call}(0) = 0" for call in ["getuid", "getgid", "uname", "socket"] * 8]),
    )
    tests = [
        service_log("web", 9),
        service_log("store", 9),
        service_log("web", 3, DATE),
        service_log("web", 9, other),
    ]
    assert flags(detector, tmp_path, *tests, arguments=arguments) == [False, False, False, True]
    if arguments:
        alike = spawns("/bin/sh", *spawns("/bin/id", *opens("/etc/localtime")))
        assert flags(detector, tmp_path, service_log("web", 9, alike), service_log("store", 9, DATE)) == [
            True,
            True,
        ]


def test_what_a_shell_may_start_depends_on_who_started_it(tmp_path):
    backup = spawns("/bin/sh", *spawns("/bin/tar"))
    detector = fit_logs(tmp_path, [service_log("web", 0, DATE), service_log("store", 0, backup)], "stide")
    assert flags(detector, tmp_path, service_log("store", 1, backup), service_log("web", 1, backup)) == [
        False,
        True,
    ]


def test_a_log_that_starts_in_the_middle_is_judged_by_all_programs_together(both, tmp_path):
    logs = [service_log("web", 4, *calls) for calls in ([], [SHELL], [opens("/etc/shadow")])]
    attached = ["".join(log.splitlines(keepends=True)[50:]) for log in logs]
    assert flags(Detector.load(both), tmp_path, *attached) == [False, True, True]
    assert flags(Detector.load(both), tmp_path, *logs[:2], arguments=False) == [False, True]


def test_a_threshold_that_nothing_could_pass_is_an_error():
    data = labelled([[f"call{run}", f"other{run}"] * 200 for run in range(30)], [])
    with pytest.raises(TracecrfError, match="nothing could pass"):
        Fitter(data, model={"name": "stide"}, ngram=3).fit(np.arange(30))


def test_a_detector_holds_no_readable_name_and_a_page_is_private_text(both, command, tmp_path):
    assert not re.search(rb"/srv|uploads|10\.0\.0\.5|sbin|store|\.jpg", both.read_bytes())
    (tmp_path / "log").write_text(service_log("web", 7, spawns("/tmp/<script>\\33[2J", *spawns("/bin/id"))))
    page = tmp_path / "page.html"
    assert command("scan", both, tmp_path / "log", "--html", page)[0] == 1
    assert stat.S_IMODE(page.stat().st_mode) == 0o600
    tree = page.read_text().partition('<ul class="tree">')[2]
    assert tree.index("/usr/sbin/web") < tree.index("/tmp/&lt;script&gt;\\x1b[2J") < tree.index("/bin/id")
    assert "<script>" not in page.read_text()
    assert "web started /tmp/<script>\\x1b[2J" in command("scan", both, tmp_path / "log")[1]


def test_a_trained_detector_whose_rules_judge_alone_scans_without_torch(both, tmp_path):
    (tmp_path / "log").write_text(service_log("web", 7, SHELL))
    program = "import sys; sys.modules['torch'] = None; from tracecrf.cli import main; main()"
    assert subprocess.run([sys.executable, "-c", program, "scan", both, tmp_path / "log"]).returncode == 1


def test_marginals_are_high_at_the_intrusion_alone(both, tmp_path):
    traces = read_logs(tmp_path, service_log("web", 7, writes("/srv/www/uploads/1.php")))
    [chances] = Detector.load(both).marginals(traces)
    [call] = np.flatnonzero(
        traces.objects == [item.name for item in traces.object_table].index("/srv/www/uploads/1.php")
    )
    assert (len(chances), chances[call]) == (len(traces.calls), 1)
    assert np.abs(np.flatnonzero(chances > 0.5) - call).max() < 10
    with pytest.raises(TracecrfError, match="model=crf"):
        fitted("nb").marginals(synthetic(1).traces)


def test_accept_passes_that_behaviour_and_no_other(both, command, watch, tmp_path):
    fine = [DATE, writes("/srv/www/cache/1.json"), ["sethostname(0) = 0", "sync() = 0"] * 30]
    (log := tmp_path / "log").write_text(service_log("web", 7, *fine))
    before = both.read_bytes()
    assert command("scan", both, log)[0] == 1
    assert command("accept", both, log, "--output", taught := tmp_path / "taught")[0] == 0
    assert (command("scan", taught, log)[0], both.read_bytes()) == (0, before)
    assert watch(taught, service_log("web", 8, *fine, writes("/srv/www/cache/2.json"))) == (0, [])
    others = [service_log("web", 8, calls) for calls, _ in INTRUSIONS.values()] + [
        service_log("store", 8, DATE)
    ]
    assert all(flags(Detector.load(taught), tmp_path, *others))
    assert command("accept", taught, log, "--output", tmp_path / "again")[0] == 0
    assert command("accept", both, log, "--output", taught)[0] == 0


def test_accept_overwrites_nothing_but_another_detector(both, command, tmp_path):
    (log := tmp_path / "log").write_text(service_log("web", 7))
    (notes := tmp_path / "notes").write_text("mine")
    for output, message in [(both, "also an input"), (log, "also an input"), (notes, "will not replace")]:
        status, _, errors = command("accept", both, log, "--output", output)
        assert (status, message in errors) == (2, True)
    assert notes.read_text() == "mine"


@pytest.mark.parametrize("model", ["crf", "crf_copied", "nb", "svm", "markov", "stide", "knn"])
def test_accept_works_for_every_model_without_arguments(model, tmp_path):
    detector, test = fitted(model), synthetic(seed=1)
    calls = test.traces[int(np.argmax(detector.score(test.traces)))]
    novel = [call for call in calls for call in (call, "mlock")]
    own = Traces.from_calls([novel if model in ("crf", "stide") else calls])
    assert detector.score(own)[0] > 0
    accepted(detector, own)[0].save(tmp_path / "taught")
    taught = Detector.load(tmp_path / "taught")
    assert taught.score(own)[0] <= 0
    others = test.traces.take([test.traces[trace] != own[0] for trace in range(len(test.labels))])
    assert (taught.score(others) > 0).tolist() == (detector.score(others) > 0).tolist()


@pytest.mark.parametrize("model", ["crf", "stide"])
def test_where_every_capture_is_another_program_a_new_one_is_no_intrusion(model, tmp_path):
    def log(number, *calls):
        name = "".join(chr(97 + int(digit)) for digit in f"{number:03}")
        return service_log("store", number, *calls, requests=20).replace("store", name)

    detector = fit_logs(tmp_path, [log(number) for number in range(40)], model)
    assert detector.profile.unknown_programs == "ignored"
    assert flags(detector, tmp_path, log(99), log(3), log(3, SHELL)) == [False, False, True]


def test_a_program_that_reads_anywhere_is_still_judged_by_what_it_writes(tmp_path):
    def log(number, act=opens):
        return service_log("web", number, act(f"/{chr(97 + number) * (number + 1)}/file"), requests=20)

    detector = fit_logs(tmp_path, [log(number) for number in range(12)])
    assert flags(detector, tmp_path, log(20), log(20, writes)) == [False, True]


def test_the_many_tools_of_one_script_mute_nothing(tmp_path):
    def log(*others):
        tools = [call for at in range(12) for call in spawns(f"/bin/{chr(97 + at)}", *["read(0) = 0"] * at)]
        return service_log("store", 0, [*tools, *others], requests=5)

    traces = read_logs(tmp_path, log())
    detector = tracecrf.train(model="stide", traces=traces, labels=[0] * len(traces)).detector
    assert flags(detector, tmp_path, log(), log(*spawns("/tmp/a"))) == [False, True]


def test_acts_with_normal_requests_between_them_are_incidents_of_their_own(both, watch):
    acts = [SHELL, connects("10.9.9.9", 4444), writes("/srv/www/uploads/1.php"), SHELL]
    lines = watch(both, service_log("web", 7, *acts, requests=20), "--json")[1]
    assert [json.loads(line)["output_fields"]["tracecrf.reason"] for line in lines] == [
        "run",
        "connect",
        "write",
        "run",
    ]


def test_a_scan_by_stat_is_one_incident_across_workers(both, watch):
    scan = [
        call
        for page in range(60)
        for call in (f'stat("/srv/www/{page}", 0x1) = {MISSING}', "writev(4, [], 1) = 9")
    ]
    [line] = watch(both, service_log("web", 7, [scan, scan]))[1]
    assert "web had a burst of failed calls, such as stat" in line


@pytest.mark.parametrize("model", ["crf", "stide"])
@pytest.mark.parametrize("arguments", [True, False])
def test_one_short_run_of_each_service_is_enough(model, arguments, tmp_path):
    logs = [service_log(name, 0, requests=8) for name in ("web", "store")]
    detector = fit_logs(tmp_path, logs, model, arguments)
    assert flags(
        detector, tmp_path, *logs, service_log("web", 0, SHELL, requests=8), arguments=arguments
    ) == [False, False, True]
