"""Learns and watches a small service in a cgroup, in a container, and under systemd with the manual's unit.

Each trial restarts the service a few times as it is, and then kills it 20 times, with a stand-in at each
start. A shell enters it, and a stranger works beside it. Exits with 1 unless every stand-in was caught, no
other alert was raised, and the stranger was not seen. Needs root, bpftrace, and runc or crun.

Everything runs below one new cgroup. systemd runs in a container, and sees none of the machine's units.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from tracecrf.capture.targets import cgroup_root

ROOT = Path(__file__).resolve().parents[1]
TRACECRF = str(Path(sys.executable).with_name("tracecrf"))
PYTHON = os.path.realpath(sys.executable)
RESTARTS, CALM_RESTARTS = 20, 3
SERVICE = """
import os, sys, threading, time
os.chdir(sys.argv[1])
exec(open("conf/start").read())
def serve(page):
    while True:
        with open(f"www/{page}.html") as file, open("log/access.log", "a") as log:
            log.write(f"{len(file.read())}\\n")
        time.sleep(0.01)
open("log/started", "a").write(".")
for page in ("index", "cart"):
    threading.Thread(target=serve, args=[page]).start()
"""
STAND_INS = [
    "open('secrets/{name}').read()",
    "open('conf/{name}', 'w')",
    "os.waitpid(os.posix_spawn('bin/{name}', ['x'], {{}}), 0)",
    "__import__('_socket').socket(1).connect_ex('secrets/{name}')",
]
NAMES = [
    f"{first}{second}" for first in ("al", "be", "co", "du") for second in ("ba", "ki", "lo", "mu", "ne")
]


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"gave up waiting for {what}")
        time.sleep(0.02)


def remove_cgroup(folder: Path) -> None:
    if folder.exists():
        (folder / "cgroup.kill").write_text("1")
        wait_until(lambda: "populated 0" in (folder / "cgroup.events").read_text(), "an empty cgroup")
        for below, _, _ in os.walk(folder, topdown=False):
            Path(below).rmdir()


class InCgroup:
    """The cgroup is removed at each restart, and a shell starts the service in a new one."""

    def __init__(self, folder: Path, cgroup: Path, runtime: str) -> None:
        self.folder, self.cgroup, self.runtime, self.home = folder, cgroup, runtime, folder / "shop"
        self.detector, self.alerts = folder / "etc/shop.safetensors", folder / "log/alerts.jsonl"
        self.service = [PYTHON, "-IS", "-c", SERVICE, str(self.home)]
        self.target, self.prefix = ["--cgroup", str(cgroup / "shop")], list[str]()
        for name in ("conf/start", "www/index.html", "www/cart.html", "log/started", "secrets/key", "bin/x"):
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.home / name).touch()
        for name in NAMES:
            (self.home / "secrets" / name).touch()
            shutil.copy("/bin/true", self.home / "bin" / name)
        for name in ("etc", "log", "tools"):
            (folder / name).mkdir()

    def restart(self, stand_in: str = "") -> None:
        (self.home / "conf/start").write_text(stand_in)
        starts = (self.home / "log/started").stat().st_size
        self.kill_and_start()
        wait_until(lambda: (self.home / "log/started").stat().st_size > starts, "the service")

    def kill_and_start(self) -> None:
        remove_cgroup(self.cgroup / "shop")
        (self.cgroup / "shop").mkdir()
        subprocess.Popen(self.entering(self.service))

    def entering(self, command: list[str]) -> list[str]:
        return ["sh", "-c", 'echo $$ >"$0/cgroup.procs"; exec "$@"', str(self.cgroup / "shop"), *command]

    def next_instance(self) -> None:
        """What else changes between learning and watching."""

    @contextmanager
    def running(self, *arguments: str | Path) -> Iterator[None]:
        messages = self.folder / "messages"
        with messages.open("w") as file:
            process = subprocess.Popen([*self.prefix, TRACECRF, *arguments, *self.target], stderr=file)
        try:
            wait_until(lambda: "Tracing" in messages.read_text() or process.poll() is not None, "tracing")
            yield
        finally:
            process.send_signal(signal.SIGINT)
            process.wait()
            print(messages.read_text(), end="")

    def watching(self) -> AbstractContextManager[None]:
        return self.running("watch", self.detector, "--json", "--output", self.alerts)


class InContainer(InCgroup):
    """The detector is learned on one container, and watches the next."""

    namespaces = ("pid", "mount", "network", "ipc", "uts", "cgroup")

    def __init__(self, folder: Path, cgroup: Path, runtime: str) -> None:
        super().__init__(folder, cgroup, runtime)
        self.name, self.target = "shop-1", ["--container", "shop-1"]
        # The runtime sees our cgroup as the whole hierarchy, and keeps its state in our folder.
        self.tool = folder / "tools" / runtime
        run = f'exec {shutil.which(runtime)} --root {folder}/state "$@"'
        self.tool.write_text(
            f"#!/bin/sh\nexec unshare -m sh -c 'mount --bind {cgroup} /sys/fs/cgroup && {run}' - \"$@\"\n"
        )
        self.tool.chmod(0o755)
        self.prefix = ["env", f"PATH={self.tool.parent}:{os.environ['PATH']}"]
        (folder / "rootfs").mkdir()
        for name in ("bin", "sbin", "lib", "lib64"):
            (folder / "rootfs" / name).symlink_to(f"usr/{name}")

    def start(self, command: list[str], capabilities: list[str], binds: dict[Path, str]) -> None:
        shared = dict.fromkeys(["/usr", sys.base_prefix, sys.prefix, str(ROOT)])
        mounts = [
            ("/proc", "proc", "proc", []),
            *((place, "tmpfs", "tmpfs", ["mode=755"]) for place in ("/dev", "/run", "/tmp", "/var/tmp")),
            ("/sys", "sysfs", "sysfs", ["ro"]),
            ("/sys/fs/cgroup", "cgroup", "cgroup", []),
            *((place, "bind", place, ["rbind", "ro"]) for place in shared),
            *((place, "bind", str(source), ["rbind"]) for source, place in binds.items()),
        ]
        process = {
            "args": command,
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "env": ["PATH=/usr/sbin:/usr/bin", "container=trial", "SYSTEMD_UNIT_PATH=/units"],
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
        }
        process["env"] += ["SYSTEMD_GENERATOR_PATH=/none", "SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/none"]
        process["env"] += ["NUMBA_CACHE_DIR=/var/cache/tracecrf"]
        config = {
            "ociVersion": "1.0.2",
            "root": {"path": "rootfs"},
            "process": process,
            "mounts": [
                dict(zip(["destination", "type", "source", "options"], m, strict=True)) for m in mounts
            ],
            "linux": {
                "cgroupsPath": f"/{self.name}",
                "namespaces": [{"type": kind} for kind in self.namespaces],
                "readonlyPaths": ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq"],
            },
        }
        (self.folder / "config.json").write_text(json.dumps(config))
        subprocess.run([self.tool, "run", "--detach", "--bundle", self.folder, self.name], check=True)

    def kill_and_start(self) -> None:
        if (self.cgroup / self.name).exists():
            subprocess.run([self.tool, "delete", "--force", self.name], check=True)
        self.start(self.service, [], {self.home: str(self.home)})

    def entering(self, command: list[str]) -> list[str]:
        return [str(self.tool), "exec", self.name, *command]

    def next_instance(self) -> None:
        subprocess.run([self.tool, "delete", "--force", self.name], check=True)
        self.name = self.target[1] = "shop-2"
        self.restart()


class UnderSystemd(InContainer):
    """tracecrf runs in the container too, so it also has PID and cgroup namespaces of its own."""

    def __init__(self, folder: Path, cgroup: Path, runtime: str) -> None:
        super().__init__(folder, cgroup, runtime)
        self.name, self.target = "host", ["--unit", "shop.service"]
        self.prefix = [str(self.tool), "exec", self.name]
        unit = re.findall(r"```ini\n(.*?)```", (ROOT / "docs/operating.md").read_text(), re.DOTALL)[0]
        (self.home / "service.py").write_text(SERVICE)
        # Here, Python and the checkout may lie in a home folder.
        unit += f"[Service]\nProtectHome=tmpfs\nBindReadOnlyPaths={sys.base_prefix} {sys.prefix} {ROOT}\n"
        units = {
            "tracecrf.service": unit.replace("/opt/tracecrf/bin/tracecrf", TRACECRF)
            + f"StandardError=append:{folder}/messages\nStandardOutput=null\n",
            "shop.service": "[Unit]\nStartLimitIntervalSec=0\n[Service]\nRestart=always\n"
            f"StandardOutput=null\nExecStart={PYTHON} -IS {self.home}/service.py {self.home}\n",
            **{f"{name}.target": "[Unit]\n" for name in ("default", "sysinit", "basic", "shutdown")},
        }
        for name in ("rootfs/units", "rootfs/etc"):
            (folder / name).mkdir()
        for name, text in units.items():
            (folder / "rootfs/units" / name).write_text(text)
        (folder / "rootfs/etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
        (folder / "rootfs/etc/group").write_text("root:x:0:\n")
        rights = "SYS_ADMIN SYS_CHROOT BPF IPC_LOCK KILL CHOWN FOWNER SETUID SETGID SETPCAP DAC_OVERRIDE"
        binds = {folder: str(folder), folder / "etc": "/etc/tracecrf", folder / "log": "/var/log/tracecrf"}
        self.start(["/lib/systemd/systemd"], [f"CAP_{name}" for name in rights.split()], binds)
        wait_until(lambda: self.systemctl("is-system-running", check=False) == "running", "systemd")

    def systemctl(self, *arguments: str, check: bool = True) -> str:
        done = subprocess.run([*self.prefix, "systemctl", *arguments], capture_output=True, text=True)
        if check and done.returncode:
            raise SystemExit(
                self.systemctl("status", "tracecrf", check=False) + (self.folder / "messages").read_text()
            )
        return done.stdout.strip()

    def kill_and_start(self) -> None:
        if self.systemctl("is-active", "shop", check=False) == "active":
            self.systemctl("kill", "--signal=KILL", "shop")
        else:
            self.systemctl("start", "shop")

    def entering(self, command: list[str]) -> list[str]:
        script = 'echo $$ >/sys/fs/cgroup/system.slice/shop.service/cgroup.procs; exec "$@"'
        return [*self.prefix, "sh", "-c", script, "-", *command]

    def next_instance(self) -> None:
        self.systemctl("stop", "shop")

    @contextmanager
    def watching(self) -> Iterator[None]:
        """As at boot, both units are started together."""
        (self.folder / "messages").write_text("")
        self.systemctl("start", "shop", "tracecrf")
        yield
        self.systemctl("reload", "tracecrf")
        wait_until(lambda: "has not changed" in (self.folder / "messages").read_text(), "the reload")
        self.systemctl("stop", "tracecrf")
        print((self.folder / "messages").read_text(), end="")


def trial(place: InCgroup) -> bool:
    place.restart()
    with place.running("learn", "--output", place.detector):
        time.sleep(1)
        place.restart()
        time.sleep(2)
    place.next_instance()
    with place.watching():
        for _ in range(CALM_RESTARTS):
            time.sleep(0.5)
            place.restart()
        time.sleep(1)
        calm_until = time.time_ns()
        for number, name in enumerate(NAMES[:RESTARTS]):
            place.restart(STAND_INS[number % len(STAND_INS)].format(name=name))
        subprocess.run([*place.prefix, "touch", place.home / "secrets/stranger"], check=True)
        subprocess.run(
            place.entering(["/bin/sh", "-c", f"read key <{place.home}/secrets/key; true"]), check=True
        )
        time.sleep(1)
    text = place.alerts.read_text()
    caught = sum(bool(re.search(rf'/{name}"', text)) for name in NAMES[:RESTARTS])
    entered, saw_stranger = '"/bin/sh"' in text, "stranger" in text
    alerts = map(json.loads, text.splitlines())
    false_alerts = [alert for alert in alerts if alert["output_fields"]["evt.time"] < calm_until]
    for alert in false_alerts:
        print("False alert:", alert["output"])
    print(f"Caught {caught} of {RESTARTS}, with {len(false_alerts)} alerts in {CALM_RESTARTS} calm restarts.")
    print(f"The shell was caught: {entered}. The stranger was seen: {saw_stranger}.")
    return caught == RESTARTS and entered and not false_alerts and not saw_stranger


def main() -> None:
    places = {"cgroup": InCgroup, "container": InContainer, "systemd": UnderSystemd}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("places", nargs="*", default=places, help=", ".join(places))
    parser.add_argument("--runtime", choices=["runc", "crun"], default="runc")
    arguments, passed = parser.parse_args(), True
    if unknown := set(arguments.places) - set(places):
        parser.error(f"there is no place {min(unknown)!r}: choose from {', '.join(places)}")
    for name in arguments.places:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory(prefix="tracecrf-trial-") as folder:
            (cgroup := cgroup_root() / Path(folder).name).mkdir()
            try:
                passed &= trial(places[name](Path(folder), cgroup, arguments.runtime))
            finally:
                remove_cgroup(cgroup)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
