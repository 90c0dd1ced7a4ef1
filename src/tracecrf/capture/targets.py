"""What is to be traced: a command, process trees, and the cgroups behind paths, units and containers."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tracecrf.capture import probes, tree
from tracecrf.errors import TracecrfError

_AFFIXES = re.compile(r"^(docker|libpod|crio|cri-containerd|runc|crun)-|\.scope$")
"""What engines and runtimes put around the ID of a container, to name its cgroup."""


class Cgroup(NamedTuple):
    path: Path
    """Relative to the root of the hierarchy."""
    workload: str
    """Its name in recordings, profiles and alerts."""

    def is_populated(self) -> bool:
        with suppress(OSError):
            return "populated 1" in (cgroup_root() / self.path / "cgroup.events").read_text()
        return False


@dataclass(frozen=True)
class Targets:
    name: str
    command: list[str] = field(default_factory=list)
    pids: list[int] = field(default_factory=list)
    cgroups: list[Cgroup] = field(default_factory=list)
    capture: str = "auto"

    @property
    def inputs(self) -> tuple[str, ...]:
        """What may name a file that the command needs."""
        return (shutil.which(self.command[0]) or "", *self.command[1:]) if self.command else ()


def find_targets(
    command: Sequence[str] = (),
    pids: Sequence[int] = (),
    cgroups: Sequence[str] = (),
    units: Sequence[str] = (),
    containers: Sequence[str] = (),
    capture: str = "auto",
) -> Targets:
    if sys.platform != "linux":
        raise TracecrfError("tracing needs Linux. Elsewhere, give a recording or another tool's log")
    if bool(command) == bool(pids or cgroups or units or containers):
        raise TracecrfError(
            "give either a running target (-p, --cgroup, --unit, --container) or what to run or read"
            + (", not both" if command else "")
        )
    if command:
        if not shutil.which(command[0]):
            raise TracecrfError(f"there is no command {command[0]}")
        return Targets(Path(command[0]).name, command=list(command), capture=capture)
    if capture == "strace" and (cgroups or units or containers):
        raise TracecrfError("strace cannot follow a cgroup, unit or container: leave out --capture")
    found = [*map(_by_path, cgroups), *map(_by_unit, units), *map(_by_container, containers)]
    for cgroup in found:
        if _cgroup_of(os.getpid()).is_relative_to(cgroup.path):
            raise TracecrfError(f"tracecrf itself runs in {cgroup.workload}, and would trace its own calls")
        words = sum(len(os.fsencode(name)) // 8 + 1 for name in cgroup.path.parts)
        if len(cgroup.path.parts) > probes.CGROUP_LEVELS or words > probes.CGROUP_WORDS:
            raise TracecrfError(f"the path of {cgroup.workload} is too long: give a cgroup above it")
    leaders = list(dict.fromkeys(map(tree.leader, pids)))
    names = [tree.status(pid).get("Name", str(pid)) for pid in leaders] + [each.workload for each in found]
    name = ",".join(names) if len(names) < 4 else f"{len(names)} targets"
    return Targets(name, pids=leaders, cgroups=found, capture=capture)


@cache
def cgroup_root() -> Path:
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        _, _, _, top, place, *_ = line.split()
        if " - cgroup2 " in line and top == "/" and Path(place, "cgroup.controllers").exists():
            return Path(place)
    raise TracecrfError("a cgroup, unit or container as a target needs cgroup v2, which is not mounted")


def _by_path(text: str) -> Cgroup:
    """With the mount point, or without it, as in /proc/PID/cgroup."""
    root = cgroup_root()
    for folder in (Path(text).resolve(), (root / text.lstrip("/")).resolve()):
        if folder.is_relative_to(root) and folder.is_dir():
            path = folder.relative_to(root)
            return Cgroup(path, path.name if path.suffix == ".service" else f"/{path}".removesuffix("."))
    raise TracecrfError(f"there is no cgroup {text} in the cgroup v2 hierarchy at {root}")


def _by_unit(name: str) -> Cgroup:
    """A unit that is not running will have its cgroup in its slice."""
    name += "" if name.endswith((".service", ".scope", ".slice", ".socket")) else ".service"
    answer = _ask("systemctl", "show", "--property=Id,LoadState,Slice,ControlGroup", "--", name)
    unit = dict(line.split("=", 1) for line in answer.splitlines())
    if unit.get("LoadState") != "loaded":  # It may be a user's, or belong to another systemd.
        return Cgroup(_search(f"unit {name}", lambda folder: folder == name), name)
    words = unit["Slice"].removesuffix(".slice").strip("-").split("-")
    slices = ["-".join(words[:count]) + ".slice" for count in range(1, len(words) + 1) if words[0]]
    return Cgroup(Path(unit["ControlGroup"].lstrip("/") or Path(*slices, unit["Id"])), unit["Id"])


def _by_container(name: str) -> Cgroup:
    """The workload is its image without the tag, or else its root folder: the next one has the same."""
    for runtime in ("runc", "crun"):
        if (state := json.loads(_ask(runtime, "state", "--", name) or "{}")).get("pid"):
            return Cgroup(_cgroup_of(state["pid"]), str(Path(state.get("bundle", ""), state["rootfs"])))
    image = ""
    for engine in ("docker", "podman"):
        if answer := _ask(engine, "container", "inspect", "--format={{.Id}} {{.Config.Image}}", "--", name):
            name, image = answer.split()
            break

    def is_container(folder: str) -> bool:
        found = _AFFIXES.sub("", folder)
        return found == name or bool(name and found.startswith(name) and re.fullmatch("[0-9a-f]{64}", found))

    path = _search(f"running container {name}", is_container)
    return Cgroup(path, re.sub(r"(:[^/]*)?(@.*)?$", "", image, count=1) or name)


def _search(what: str, is_wanted: Callable[[str], bool]) -> Path:
    root = cgroup_root()
    found = [Path(above, name) for above, names, _ in os.walk(root) for name in names if is_wanted(name)]
    if len(found) > 1:
        raise TracecrfError(f"the {what} may be {found[0]} or {found[1]}: give --cgroup")
    if not found:
        raise TracecrfError(f"there is no {what}")
    return found[0].relative_to(root)


def _cgroup_of(pid: int) -> Path:
    return Path(Path(f"/proc/{pid}/cgroup").read_text().partition("0::/")[2].rstrip("\n"))


def _ask(*command: str) -> str:
    """Empty if the program is not installed, or does not know the name."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=10)
    return ""
