"""`watch` on a target: only the user ends a command, and an unwatched target is no all-clear."""

import os
import shutil
import signal
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from cgroups import inside, own_cgroup
from examples import TRACECRF, fit, labelled
from tracing import PYTHON, SERVICE, answers, helpers_of, require, require_attaching, started, traced_service
from watching import json_lines, run_watch, wait_for

from tracecrf import cli
from tracecrf.capture.targets import find_targets
from tracecrf.capture.tree import is_running
from tracecrf.live.feeds import traced

needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


def watched_service(detector, output):
    return traced_service("watch", detector, "--json", "--output", output)


@needs_strace
def test_a_command_is_traced_and_sigterm_leaves_nothing_behind(stide, tmp_path):
    with watched_service(stide, tmp_path / "alerts") as (process, service):
        wait_for(lambda: (tmp_path / "alerts").read_text().endswith("\n"))
        helpers = helpers_of(process)
        process.terminate()
        assert process.wait(60) == 1
        assert process.stdout.read() == ""
    assert json_lines(tmp_path / "alerts")[0]["output_fields"]["proc.pid"] == service
    assert not any(map(is_running, helpers.values()))


@needs_strace
def test_a_killed_tracer_is_an_alert_and_an_error(stide, tmp_path):
    with watched_service(stide, tmp_path / "alerts") as (process, _):
        wait_for(lambda: (tmp_path / "alerts").read_text().endswith("\n"))
        helpers = helpers_of(process)
        os.kill(helpers.get("bpftrace") or helpers["strace"], signal.SIGKILL)
        assert process.wait(60) == 2
        assert answers(process)
    assert any("run on unwatched" in alert["output"] for alert in json_lines(tmp_path / "alerts"))


@needs_strace
def test_a_command_outlives_a_full_disk(stide):
    with watched_service(stide, "/dev/full") as (process, _):
        assert any("No space left" in line for line in process.stderr)
        assert "Intrusive" in process.stderr.readline()
        assert answers(process)
        process.kill()


@needs_strace
def test_a_command_outlives_a_crash(stide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = "touch started; until test -e go; do sleep 0.05; done; touch finished"
    feed = traced(find_targets(["sh", "-c", script]), stide)

    def chunks():
        with closing(feed.chunks):
            for chunk in feed.chunks:
                yield chunk
                assert not Path("started").exists()

    with pytest.raises(AssertionError):
        run_watch(stide, replace(feed, chunks=chunks()))
    Path("go").touch()
    wait_for(Path("finished").exists)


@needs_strace
@pytest.mark.parametrize(
    "program",
    [
        "import os; os.kill(os.getpid(), 9)",
        "import os, threading; threading.Thread(target=os.execv, args=['/bin/true', ['true']]).start()",
        "import os, threading, time; threading.Thread(target=time.sleep, args=[60]).start(); os._exit(3)",
        "import os, time; os.fork() or time.sleep(0.1)",
    ],
    ids=["killed", "exec in a thread", "exit beside a thread", "daemon"],
)
def test_a_command_that_ends_in_any_way_was_seen_whole(command, stide, program):
    status, alerts, _ = command("watch", stide, "--", *PYTHON, "-c", program)
    assert (status, "not judged" in alerts) == (1, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "absent", "--json"], "there is no command absent"),
        (["absent", "--json"], "absent: No such file"),
    ],
)
def test_only_what_follows_two_dashes_is_a_command(stide, capfd, arguments, message):
    assert cli.run(["watch", str(stide), *arguments]) == 2
    assert message in capfd.readouterr().err


@needs_strace
def test_a_command_is_not_started_for_a_detector_that_cannot_judge_it(command, tmp_path):
    fit(labelled([[3, 4, 5]], [[11, 11]]), "nb", 1).save(tmp_path / "detector")
    status, _, messages = command("watch", tmp_path / "detector", "--", "touch", tmp_path / "started")
    assert (status, "bare numbers" in messages, (tmp_path / "started").exists()) == (2, True, False)


def test_a_cgroup_that_stays_empty_is_an_alert_and_watching_goes_on(stide, tmp_path):
    alerts = tmp_path / "alerts"
    with (
        own_cgroup() as cgroup,
        started(TRACECRF, "watch", stide, "--cgroup", cgroup, "--json", "--output", alerts) as watcher,
    ):
        wait_for(lambda: json_lines(alerts))
        subprocess.run(inside(cgroup, *PYTHON, "-c", ""), check=True)
        watcher.terminate()
        assert watcher.wait(60) == 1
    gone, intrusion, *_ = json_lines(alerts)
    assert (gone["rule"], intrusion["rule"]) == ("Target gone", "Intrusive system-call sequence")
    assert {alert["output_fields"]["tracecrf.workload"] for alert in (gone, intrusion)} == {f"/{cgroup.name}"}


@pytest.mark.parametrize("capture", ["kernel", "strace"])
def test_each_of_several_processes_is_watched_and_its_end_is_an_alert(stide, tmp_path, capture):
    require(capture)
    require_attaching(capture)
    with started(*PYTHON, "-c", SERVICE) as first, started(*PYTHON, "-c", SERVICE) as second:
        pids = [int(service.stdout.readline()) for service in (first, second)]
        options = ["-p", pids[0], "-p", pids[1], "--capture", capture, "--verdicts", tmp_path / "verdicts"]
        with started(TRACECRF, "watch", stide, *options) as watcher:
            assert "Tracing" in watcher.stderr.readline()
            first.stdin.close()
            assert any(f"process {pids[0]} has ended" in line for line in watcher.stdout)
            second.stdin.close()
            assert f"process {pids[1]} has ended" in watcher.stdout.read()
    assert (watcher.returncode != 0, len(json_lines(tmp_path / "verdicts"))) == (True, 2)
