"""`learn`, `profile` and `accept`, and the workloads and incidents of a learned detector."""

import json
import pickle
import stat
import subprocess
import sys

import pytest
import yaml
from services import (
    DATE,
    INTRUSIONS,
    MISSING,
    SHELL,
    connects,
    normal_logs,
    opens,
    service_log,
    writes,
)

from tracecrf import Detector, TracecrfError, read_traces
from tracecrf.capture.selection import ONLY_OBJECTS, Selection
from tracecrf.capture.syntax import note


@pytest.fixture
def operator(command, monkeypatch, tmp_path):
    class Operator:
        detector = tmp_path / "detector"

        def files(self, *texts):
            paths = [tmp_path / f"{abs(hash(text))}.log" for text in texts]
            for path, text in zip(paths, texts, strict=True):
                path.write_text(text)
            return paths

        def learn(self, *logs):
            status, _, notes = command("learn", *self.files(*logs), "--output", self.detector)
            assert status == 0, notes
            return notes

        def watch(self, log):
            with self.files(log)[0].open() as fed:
                monkeypatch.setattr(sys, "stdin", fed)
                status, output, _ = command("watch", self.detector, "-", "--json")
            return status, output

        def alerts(self, log):
            return [json.loads(line)["output_fields"] for line in self.watch(log)[1].splitlines()]

        def status(self, log):
            status = command("scan", self.detector, *self.files(log))[0]
            assert self.watch(log)[0] == status
            return status

        def change(self, name, *arguments):
            result = command(name, self.detector, *arguments, "--output", new := tmp_path / "new")
            if new.exists():
                new.replace(self.detector)
            return result

        def profile(self):
            return command("profile", self.detector)[1]

    return Operator()


def attached(log, **who):
    """The log of a service that was already running."""
    first, _, rest = log.partition("\n")
    note = " ".join(f'{key}="{value}"' for key, value in ({"exe": "/usr/bin/python3"} | who).items())
    return f"{' '.join(first.split()[:2])} +++ attached {note} ppid=1 +++\n{rest}"


def web(*acts, seed=7, **options):
    return service_log("web", seed, *acts, **options)


def test_a_learned_detector_is_private_needs_no_torch_and_catches_each_intrusion(operator):
    operator.learn(*normal_logs("web", "store"))
    assert stat.S_IMODE(operator.detector.stat().st_mode) == 0o600
    assert [operator.status(web(calls)) for calls, _ in INTRUSIONS.values()] == [1] * len(INTRUSIONS)
    assert operator.status(web(requests=1500)) == 0
    program = "import sys; sys.modules['torch'] = None; from tracecrf.cli import main; main()"
    arguments = [sys.executable, "-c", program, "watch", operator.detector, "-"]
    assert subprocess.run(arguments, input=web().encode(), capture_output=True).returncode == 0


@pytest.mark.parametrize("key", ["user", "workload"])
def test_two_services_on_one_interpreter_share_nothing(key, operator):
    secret = opens("/srv/ops/deploy.key")
    operator.learn(attached(web(), **{key: "shop"}), attached(web(secret), **{key: "ops"}))
    assert [operator.status(attached(web(secret), **{key: name})) for name in ("shop", "ops")] == [1, 0]


def test_a_detector_from_plain_logs_works_on_a_unit_and_the_reverse(operator):
    for learned, watched in [({}, {"workload": "shop.service"}), ({"workload": "shop.service"}, {})]:
        operator.learn(attached(web(requests=300), **learned))
        assert [operator.status(attached(web(act), **watched)) for act in ([], SHELL)] == [0, 1]


def test_one_noisy_workload_is_muted_alone_and_the_notes_say_so(operator):
    noisy = [
        attached(web(writes(f"/{letter * 3}/out"), seed=ord(letter)), user="reports")
        for letter in "abcdefghijkl"
    ]
    noisy = [log.replace("/out", f"/{'x' * number}out") for number, log in enumerate(noisy)]
    notes = operator.learn(*noisy, attached(web(requests=300), user="shop"))
    assert "write by python as reports" in notes
    key = writes("/home/a/.ssh/authorized_keys")
    assert [operator.status(attached(web(key), user=user)) for user in ("reports", "shop")] == [0, 1]


def test_the_notes_name_what_one_recording_alone_does(operator):
    notes = operator.learn(*normal_logs("web"), odd := web(SHELL, connects("10.9.9.9", 4444)))
    [line] = [line for line in notes.splitlines() if str(operator.files(odd)[0]) in line]
    assert "run /usr/bin/sh (web)" in line
    assert "connect 10.9.9.9:4444 (web)" in line
    assert "still arriving" in operator.learn(
        web(requests=300).replace("+++ exited with 0 +++", writes("/a/b")[0])
    )


def test_bulk_reads_count_across_threads(operator):
    def pages(numbers):
        return [call for number in numbers for call in opens(f"/srv/docs/{number}.pdf")]

    operator.learn(web(*[pages(range(5))] * 10))
    assert operator.status(web(pages([7, 8, 9] * 30))) == 0
    assert {alert["tracecrf.reason"] for alert in operator.alerts(web([pages([n]) for n in range(60)]))} == {
        "bulk"
    }


def test_a_known_sensitive_call_counts_in_a_new_order_and_load_never_does(operator):
    dropping = ["getuid() = 0", "setgid(5) = 0", "getgid() = 5"]
    operator.learn(
        *(web(["fsync(1) = 0"] * 6 + dropping + ["fsync(1) = 0"] * 6, seed=seed) for seed in range(3))
    )
    surge = [
        "clone3({flags=CLONE_VM}, 88) = -1 EAGAIN (x)",
        "pipe2([5, 6], 0) = 0",
        "tgkill(1, 2, SIGURG) = 0",
    ] * 50
    assert operator.status(web(surge, ["futex(0) = 0"] * 3000)) == 0
    assert [alert["tracecrf.reason"] for alert in operator.alerts(web(["setgid(0) = 0"]))] == ["order"]


@pytest.mark.parametrize(
    "log",
    [
        web(["openat(AT_FDCWD, 0x7ffd1000, O_RDONLY) = 3"]),
        web(['execve("./web", [], NULL) = -1 EACCES (x)']).replace("/etc/web.conf", "web.conf"),
        "7 accept4() = 4\n7 openat() = 3\n7 close() = 0\n",
    ],
    ids=["pointer", "relative", "no objects"],
)
def test_an_unknown_object_is_no_all_clear(log, operator):
    operator.learn(*normal_logs("web"))
    assert operator.status(log.replace('execve("./web", [], NULL) = -1 EACCES (x)', "close(3) = 0")) == 2


def test_python_reports_a_hidden_object_as_the_commands_do(operator):
    operator.learn(*normal_logs("web"))
    pointer = ["openat(AT_FDCWD, 0x7ffd1000, O_RDONLY) = 3"]
    logs = operator.files(web(), web(pointer), web(pointer, opens("/etc/shadow")))
    findings = Detector.load(operator.detector).scan(read_traces(*logs))
    why = "the log does not show what it tried to read"
    assert [(found["verdict"], found.get("not_judged")) for found in findings] == [
        ("normal", None),
        ("not judged", why),
        ("intrusion", why),
    ]


@pytest.mark.parametrize("unit", ["", "shop.service"])
def test_a_program_that_was_learned_under_a_shell_may_be_launched_directly(unit, operator):
    shell = ['execve("/bin/sh", ["sh"], NULL) = 0', "clone(child_stack=NULL, flags=SIGCHLD) = 100"]
    start = [f'+++ attached exe="" workload="{unit}" +++'] * bool(unit) + shell
    operator.learn("".join(f"99 1600000000.0 {line}\n" for line in start) + web())
    assert f"workload: {unit}" in operator.profile() or not unit
    assert [operator.status(log) for log in (web(), service_log("store", 7))] == [0, 1]


def test_a_detector_from_selected_calls_judges_a_full_recording(operator):
    def selected(log):
        return (note(100, ONLY_OBJECTS, 1.7e9) + Selection()(log.encode())).decode()

    unselected = ["sethostname(0) = 0", "mprotect(0x1000, 4096, PROT_READ) = 0"]
    operator.learn(*map(selected, normal_logs("web")))
    assert [operator.status(web(unselected)), operator.status(selected(web()))] == [0, 0]
    assert [operator.status(web(calls)) for calls, _ in INTRUSIONS.values()] == [1] * len(INTRUSIONS)
    operator.learn(*normal_logs("web"))
    assert operator.status(selected(web())) == 2


@pytest.mark.parametrize(("learned", "accepted", "later"), [("root", "0", "root"), ("root", "root", "0")])
def test_an_exception_holds_for_a_user_by_name_and_by_number(learned, accepted, later, operator):
    operator.learn(attached(web(), user=learned))
    new = opens("/srv/terms.pdf")
    operator.change("accept", *operator.files(attached(web(new), user=accepted)))
    assert operator.status(attached(web(new), user=later)) == 0
    ban = {"rule": "new_object", "user": accepted, "never": True, "patterns": ["/srv/www/**"]}
    edited = yaml.safe_dump(yaml.safe_load(operator.profile()) | {"exceptions": [ban]})
    operator.change("profile", "--set", *operator.files(edited))
    assert operator.status(attached(web(), user=later)) == 1


def test_a_log_of_nothing_but_execve_can_be_learned_and_accepted(operator):
    operator.learn('7 execve("/bin/date", [], NULL) = 0\n7 execve("/bin/date", [], NULL) = 0\n')
    assert operator.status(other := '7 execve("/bin/id", [], NULL) = 0\n') == 1
    assert (operator.change("accept", *operator.files(other))[0], operator.status(other)) == (0, 0)


def test_each_new_object_is_named_once_and_repeats_are_counted(operator):
    operator.learn(*normal_logs("web"))
    harmless, key = writes("/var/log/new.log"), writes("/root/.ssh/authorized_keys")
    alerts = operator.alerts(web(*[harmless * 2] * 3, [[*harmless, *key]], *[[harmless]] * 25))
    named = [
        name for alert in alerts if not alert["tracecrf.repeats"] > 5 for name in alert["tracecrf.objects"]
    ]
    assert named == ["/var/log/new.log", "/root/.ssh/authorized_keys"]
    assert len({alert["tracecrf.incident"] for alert in alerts}) == 2
    assert (len(alerts), alerts[-1]["tracecrf.repeats"] > 10) == (3, True)


def test_workers_with_no_known_parent_do_not_alert_in_turns(operator):
    operator.learn(*normal_logs("web"))
    lines = (f"{7 + turn % 3} {1.7e9 + turn:.6f} {opens('/etc/shadow')[0]}\n" for turn in range(9))
    assert len(operator.alerts("".join(lines))) == 3


def test_the_profile_comes_back_unchanged_and_edits_take_effect(operator):
    operator.learn(*normal_logs("web"))
    text = operator.profile()
    assert operator.change("profile", "--set", *operator.files(text))[0] == 0
    assert operator.profile() == text
    ban = "exceptions:\n- {rule: new_object, never: true, patterns: [/srv/www/page1*]}"
    for old, new in [("    - 10.0.0.5:5432\n", ""), ("exceptions: []", ban)]:
        assert operator.change("profile", "--set", *operator.files(text.replace(old, new)))[0] == 0
        assert operator.status(web()) == 1
    wider = text.replace("- /etc/web.conf", "- /etc/web.conf\n    - /lib/**")
    operator.change("profile", "--set", *operator.files(wider))
    assert operator.status(web(opens("/usr/lib/a/b"))) == 0


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("- /etc/web.conf", "- /etc/*a*b*"),
        ("- 10.0.0.5:5432", "- 10.0.0.0/8:5432"),
        ("    read:", "    raed:"),
        ("    read:", "    connect:"),
        ("  objects:", "  object:"),
        ("  objects:", "\tobjects:"),
        ("exceptions: []", "exceptions: [{rule: bulk, never: true}]"),
    ],
)
def test_a_bad_edit_gets_its_line_and_changes_nothing(old, new, operator):
    operator.learn(*normal_logs("web"))
    text, before = operator.profile(), operator.detector.read_bytes()
    status, _, message = operator.change("profile", "--set", *operator.files(text.replace(old, new)))
    line = text[: text.index(old)].count("\n") + 1
    assert (status, f"line {line}:" in message, operator.detector.read_bytes()) == (2, True, before)


def test_accepting_one_incident_allows_that_alone_until_an_edit_undoes_it(operator, command):
    operator.learn(*normal_logs("web", "store"))
    crafted, secret = opens("/srv/*/{a}#.key"), opens("/etc/shadow")
    [alerts] = operator.files(operator.watch(web(crafted, DATE, secret))[1])
    before = operator.detector.read_bytes()
    status, said, _ = command("accept", operator.detector, alerts, "--incident", 1, "--dry-run")
    assert (status, said, operator.detector.read_bytes()) == (
        0,
        "web may now:\n  read /srv/\\*/\\{a}\\#.key\n",
        before,
    )
    assert operator.change("accept", alerts, "--incident", 9)[0] == 2
    assert operator.change("accept", alerts, "--incident", 1, "--incident", 2)[0] == 0
    logs = [web(crafted, DATE), web(secret), web(opens("/srv/b/{a}1.key")), service_log("store", 7, crafted)]
    assert list(map(operator.status, logs)) == [0, 1, 1, 1]
    profile = yaml.safe_load(operator.profile())
    assert all(entry["accepted"].endswith("UTC") for entry in profile["exceptions"])
    operator.change("profile", "--set", *operator.files(yaml.safe_dump(profile | {"exceptions": []})))
    assert operator.status(web(crafted)) == 1


def test_accepting_every_alert_silences_that_log_under_scan_and_watch(operator):
    operator.learn(*normal_logs("web"))
    log = web(*(calls for calls, _ in INTRUSIONS.values()))
    assert operator.change("accept", *operator.files(operator.watch(log)[1]))[0] == 0
    assert operator.status(log) == 0


def test_accepting_a_scan_or_an_unnamed_log_allows_no_reading(operator):
    operator.learn(*normal_logs("web"))
    scan = web([call for page in range(60) for call in opens(f"/srv/x/{page}.bak", result=MISSING)])
    unnamed = "".join(web(opens("/etc/shadow")).splitlines(keepends=True)[50:])
    assert operator.change("accept", *operator.files(scan, unnamed))[0] == 0
    logs = [scan, unnamed, web(opens("/srv/x/1.bak")), web(opens("/etc/shadow"))]
    assert list(map(operator.status, logs)) == [0, 0, 1, 1]


def test_a_detector_that_has_scored_can_be_sent_to_another_process(operator):
    operator.learn(*normal_logs("web"))
    detector, traces = Detector.load(operator.detector), read_traces(*operator.files(web(SHELL)))
    assert detector.scan(traces) == pickle.loads(pickle.dumps(detector)).scan(traces)


def test_saving_replaces_no_other_file(operator):
    operator.learn(*normal_logs("web"))
    with pytest.raises(TracecrfError, match="will not replace"):
        Detector.load(operator.detector).save(*operator.files("my notes"))
