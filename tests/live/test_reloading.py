"""SIGHUP brings in a new detector, if it is good, and the running processes take no harm."""

import shutil
import signal
import threading
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from examples import ATTACK, MODELS, fit, fitted, labelled, normal_calls, strace_log
from services import SHELL, service_log
from watching import COMMAND, json_lines, made_up, run_watch, watch_chunks

from tracecrf import Detector
from tracecrf.capture.chunks import IDLE

CALM = normal_calls(np.random.default_rng(0), 60)


def calls(names, exits=False):
    return strace_log([names], exits).encode()


@pytest.fixture
def reload(capfd):
    """Gives chunks until the reload is over, and then what was said of it."""

    def reload(meanwhile=()):
        signal.raise_signal(signal.SIGHUP)
        yield from meanwhile
        said = ""
        while not any(words in said for words in ("Now judging", "has not changed", "old detector stays")):
            yield IDLE
            threading.Event().wait(0.005)
            said += capfd.readouterr().err
        return said

    return reload


def test_the_new_detector_judges_a_running_process(tmp_path, reload):
    fitted("stide").save(path := tmp_path / "detector")
    lenient = fit(labelled([CALM + ATTACK + CALM] * 3, []), "stide")

    def chunks(stop):
        yield calls(CALM)
        lenient.save(path)
        yield from reload()
        yield calls(CALM + ATTACK + CALM)
        assert not json_lines(tmp_path / "alerts")
        yield calls(["ptrace", "kill"] * 10, exits=True)

    status, [alert], verdicts = watch_chunks(path, chunks, tmp_path)
    assert (status, alert["output_fields"]["evt.type"] in ("ptrace", "kill")) == (1, True)
    assert [verdict["verdict"] for verdict in verdicts] == ["normal", "intrusion"]


@pytest.mark.parametrize("model", MODELS)
def test_the_switch_raises_no_false_alert_wherever_it_falls(tmp_path, reload, model):
    fitted(model).save(path := tmp_path / "detector")
    cuts = [1, 2, 3, 7, 50, 101, *range(len(CALM) - 5, len(CALM) + 1)]

    def chunks(stop):
        yield strace_log([CALM[:cut] for cut in cuts], exits=False).encode()
        replace(fitted(model), threshold=fitted(model).threshold + 1e-9).save(path)
        assert "Now judging" in (yield from reload())
        yield strace_log([CALM[cut:] for cut in cuts]).encode()

    assert watch_chunks(path, chunks, tmp_path)[:2] == (0, [])


def test_an_intrusion_before_the_switch_still_counts(tmp_path, reload):
    fitted("stide").save(path := tmp_path / "detector")

    def chunks(stop):
        yield calls(CALM + ATTACK)
        fitted("nb").save(path)
        yield from reload()
        yield calls(CALM, exits=True)

    status, alerts, _ = watch_chunks(path, chunks, tmp_path)
    assert (status, len(alerts)) == (1, 1)


def test_the_old_detector_judges_while_the_new_one_loads(tmp_path, reload, monkeypatch):
    fitted("stide").save(path := tmp_path / "detector")
    may_load, load = threading.Event(), Detector.load

    def meanwhile():
        yield from [IDLE, calls(ATTACK, exits=True)]
        assert len(json_lines(tmp_path / "alerts")) == 1
        may_load.set()

    def chunks(stop):
        monkeypatch.setattr(Detector, "load", lambda path: may_load.wait(60) and load(path))
        fitted("nb").save(path)
        assert "Now judging" in (yield from reload(meanwhile()))

    assert watch_chunks(path, chunks, tmp_path)[0] == 1


SPOILERS = {
    "damaged": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "no detector file": lambda path: path.unlink(),
    "bare numbers": lambda path: fit(labelled([[3, 4, 5]], [[11, 11]]), "nb", 1).save(path),
}


@pytest.mark.parametrize("reason", SPOILERS)
def test_a_bad_detector_is_an_alert_and_the_old_one_stays(tmp_path, reload, reason):
    fitted("stide").save(path := tmp_path / "detector")

    def chunks(stop):
        yield calls(CALM)
        SPOILERS[reason](path)
        yield from reload()
        yield calls(ATTACK, exits=True)

    status, (refusal, intrusion), [verdict] = watch_chunks(path, chunks, tmp_path)
    assert (status, refusal["rule"], reason in refusal["output"]) == (1, "Detector not reloaded", True)
    assert refusal["output_fields"].keys() == intrusion["output_fields"].keys()
    assert verdict["calls"] == len(CALM + ATTACK)


def test_a_detector_that_needs_other_calls_than_are_traced_is_refused(tmp_path, reload):
    fitted("stide").save(path := tmp_path / "detector")

    def chunks(stop):
        replace(fitted("nb"), only_objects=True).save(path)
        assert "old detector stays" in (yield from reload())
        yield calls(CALM, exits=True)

    assert run_watch(path, made_up(chunks, targets=COMMAND), output=tmp_path / "alerts") == 0


def test_the_same_detector_changes_nothing(stide, tmp_path, reload):
    def chunks(stop):
        yield calls(CALM)
        assert "has not changed" in (yield from reload())
        yield calls(CALM, exits=True)

    assert [verdict["calls"] for verdict in watch_chunks(stide, chunks, tmp_path)[2]] == [2 * len(CALM)]


def test_a_service_is_known_after_every_switch_and_alerts_while_it_is_silent(web, tmp_path, reload):
    shutil.copy(web, path := tmp_path / "detector")
    text, detector = service_log("web", 5, SHELL), Detector.load(web)
    lines = text.encode().partition(b"/usr/bin/id")[0].splitlines(keepends=True)

    def chunks(stop):
        for number, (first, last) in enumerate(pairwise([0, 1, 3, 40, 41, 43, 200]), 1):
            yield b"".join(lines[first:last])
            replace(detector, threshold=detector.threshold + number * 1e-9).save(path)
            assert "Now judging" in (yield from reload())
        yield b"".join(lines[200:-1])
        while not json_lines(tmp_path / "alerts"):
            threading.Event().wait(0.02)
            yield IDLE

    status, [alert], _ = watch_chunks(path, chunks, tmp_path)
    assert (status, "web started /bin/sh" in alert["output"]) == (1, True)


def test_a_detector_that_needs_objects_which_are_not_read_is_refused(stide, web, tmp_path, reload):
    shutil.copy(stide, path := tmp_path / "detector")

    def chunks(stop):
        shutil.copy(web, path)
        assert "restart watch" in (yield from reload())
        yield calls(CALM, exits=True)

    assert watch_chunks(path, chunks, tmp_path)[0] == 0
