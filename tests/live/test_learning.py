"""The operator's whole job on a running target: learn, watch, read an alert and accept it."""

import hashlib
import signal

from cgroups import inside, own_cgroup
from examples import TRACECRF
from tracing import PYTHON, SERVICE, answers, require, started
from watching import json_lines, wait_for

from tracecrf import Detector

IN_THREAD = "import threading; t = threading.Thread(target=open, args=['secret']); t.start(); t.join()"


def profile_of(command, path):
    return command("profile", path)[1] if path.exists() else ""


def test_a_killed_learner_loses_nothing_and_its_alerts_can_be_accepted(command, tmp_path):
    detector, alerts = tmp_path / "detector", tmp_path / "alerts"
    for name in ("page", "secret"):
        (tmp_path / name).touch()
    with own_cgroup() as cgroup, started(*inside(cgroup, *PYTHON, "-c", SERVICE), cwd=tmp_path) as service:
        pid = int(service.stdout.readline())
        assert answers(service, IN_THREAD)
        with started(TRACECRF, "learn", "--cgroup", cgroup, "--output", detector) as learner:
            assert "Tracing" in learner.stderr.readline()
            assert answers(service, IN_THREAD.replace("secret", "page"))
            wait_for(lambda: "/page" in profile_of(command, detector))
            learner.kill()
        for _ in range(2):
            options = ["--cgroup", cgroup, "--json", "--output", alerts]
            with started(TRACECRF, "watch", detector, *options) as watcher:
                assert "Tracing" in watcher.stderr.readline()
                assert answers(service, f"open('page'); {IN_THREAD}")
                watcher.send_signal(signal.SIGINT)
                assert watcher.wait(120) == 1
    first, second = json_lines(alerts)
    fields = first["output_fields"]
    assert (fields["proc.pid"], fields["thread.tid"] != pid, fields["proc.ppid"] != pid) == (pid, True, True)
    assert (fields["fd.name"], fields["tracecrf.workload"]) == (f"{tmp_path}/secret", f"/{cgroup.name}")
    assert fields["tracecrf.detector"] == hashlib.sha256(detector.read_bytes()).hexdigest()
    assert (fields["tracecrf.incident"], second["output_fields"]["tracecrf.incident"]) == (1, 2)
    assert (", line " in first["output"], "(incident 1" in first["output"]) == (False, True)
    assert command("accept", detector, alerts, "--incident", 2, "--output", tmp_path / "new")[0] == 0
    assert "/secret" in profile_of(command, tmp_path / "new")


def test_an_earlier_detector_stays_until_learning_ends(command, stide, tmp_path):
    require("strace")
    (detector := tmp_path / "detector").write_bytes(stide.read_bytes())
    arguments = [TRACECRF, "learn", "--capture", "strace", "--output", detector, "--", *PYTHON, "-c", SERVICE]
    with started(*arguments) as learner:
        assert any("new objects in the last" in line for line in learner.stderr)
        wait_for((tmp_path / "detector.unfinished").exists)
        assert detector.read_bytes() == stide.read_bytes()
        learner.send_signal(signal.SIGINT)
        assert learner.wait(120) == 0
    assert (list(tmp_path.iterdir()), Detector.load(detector).only_objects) == ([detector], True)


def test_options_that_would_do_nothing_are_refused(command, tmp_path):
    for arguments in (["log", "--duration", "1s"], ["--format", "audit", "--", "true"], ["log", "-p", 1], []):
        assert command("learn", "--output", tmp_path / "detector", *arguments)[0] == 2
    assert not list(tmp_path.iterdir())
