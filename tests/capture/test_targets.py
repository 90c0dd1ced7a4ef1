"""Cgroups, units and containers as targets."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from cgroups import inside, own_cgroup, remove
from examples import TRACECRF
from tracing import PYTHON, SERVICE, answers, started

from tracecrf import read_traces
from tracecrf.capture.targets import find_targets
from tracecrf.errors import TracecrfError

ID = "3f2a" * 16


@pytest.fixture
def cgroup():
    with own_cgroup() as folder:
        yield folder


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """Stands in for the programs that know units and containers, so that the real ones are never asked."""

    def install(name, answer):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{answer}'\n")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    return install


def writers(path):
    """By the name of each file that was written, the workload that wrote it."""
    traces = read_traces(path)
    assert not [skip for skip in traces.skipped if skip.lost_calls]
    return {
        Path(traces.object_table[found].name).name: process.workload
        for process, start, stop in zip(
            traces.process_table, traces.offsets, traces.offsets[1:], strict=False
        )
        for found in traces.objects[start:stop]
        if traces.object_table[found].action == "write"
    }


@pytest.mark.parametrize("options", [[], ["--only-objects"]], ids=len)
def test_every_process_in_a_target_is_traced_and_no_other(cgroup, tmp_path, options):
    shop, other, output = cgroup / "a/shop.service", cgroup / "other", tmp_path / "recording.zst"
    other.mkdir()

    def touch(folder, name):
        subprocess.run(inside(folder, "/bin/touch", tmp_path / name), check=True)

    def move(process, folder):
        (folder / "cgroup.procs").write_text(str(process.pid))

    with started(*inside(shop, *PYTHON, "-c", SERVICE), cwd=tmp_path) as service:
        service.stdout.readline()
        arguments = ["record", "-o", output, "--cgroup", shop, "--cgroup", f"{cgroup.name}/other", *options]
        with started(TRACECRF, *arguments) as recorder:
            assert "Tracing" in recorder.stderr.readline()
            assert answers(service, "open('running', 'w'); os.system(': >child')")
            move(service, other)
            assert answers(service, "open('moved', 'w')")
            move(service, cgroup)
            assert answers(service, "open('left', 'w'); os.system(': >left-child')")
            for name, folder in [("above", shop.parent), ("beside", cgroup / "a/shop.service2")]:
                touch(folder, name)
            touch(shop.joinpath(*"abcdefghijklmnopqrst"), "below")
            for number in range(20):
                remove(shop.parent)
                touch(shop, f"restart-{number}")
            recorder.send_signal(signal.SIGINT)
            assert recorder.wait(60) == 0
    names = ["running", "child", "below", *(f"restart-{number}" for number in range(20))]
    assert writers(output) == dict.fromkeys(names, "shop.service") | {"moved": f"/{cgroup.name}/other"}
    traces = read_traces(output)
    assert (traces.process_table[0].program, traces.process_table[-1].is_launch) == (PYTHON[0], True)
    assert ("write", f"{tmp_path}/running") in [found[:2] for found in traces.object_table]
    assert output.read_bytes().startswith(b"\x28\xb5\x2f\xfd")


def test_a_unit_is_found_whether_or_not_it_runs(cgroup, tools):
    (cgroup / f"{cgroup.name}.service").mkdir()
    assert find_targets(units=[cgroup.name]).cgroups[0].path == Path(cgroup.name, f"{cgroup.name}.service")
    tools("systemctl", "Id=shop.service\nLoadState=loaded\nSlice=web-front.slice\nControlGroup=")
    assert find_targets(units=["alias"]).cgroups == [
        (Path("web.slice/web-front.slice/shop.service"), "shop.service")
    ]


@pytest.mark.parametrize("folder", [ID, f"docker-{ID}.scope", f"cri-containerd-{ID}.scope"])
@pytest.mark.parametrize("image", ["example.org:5000/shop", "example.org:5000/shop:1.2@sha256:ab"])
def test_a_container_is_named_after_its_image(cgroup, tools, folder, image):
    for name in (folder, f"libpod-conmon-{ID}.scope"):
        (cgroup / name).mkdir()
    assert find_targets(containers=[ID[:12]]).cgroups[0].path == Path(cgroup.name, folder)
    tools("docker", f"{ID} {image}")
    assert find_targets(containers=["shop-1"]).cgroups == [
        (Path(cgroup.name, folder), "example.org:5000/shop")
    ]


def test_a_runtimes_container_is_named_after_its_root(cgroup, tools):
    with started(*PYTHON, "-c", SERVICE) as service:
        (cgroup / "cgroup.procs").write_text(str(service.pid))
        tools("runc", json.dumps({"pid": service.pid, "rootfs": "/srv/shop/rootfs"}))
        assert find_targets(containers=["shop-1"]).cgroups == [(Path(cgroup.name), "/srv/shop/rootfs")]


def test_a_target_that_cannot_be_traced_is_explained(cgroup, tools, command, tmp_path, monkeypatch):
    for target, message in [
        ({"cgroups": [f"{cgroup}/absent"]}, "there is no cgroup"),
        ({"cgroups": [str(tmp_path)]}, "there is no cgroup"),
        ({"cgroups": ["/"]}, "itself runs in"),
        ({"units": [cgroup.name]}, "there is no unit"),
        ({"containers": [""]}, "there is no running container"),
        ({"containers": [ID]}, "there is no running container"),
        ({"cgroups": [str(cgroup)], "capture": "strace"}, "strace cannot"),
    ]:
        with pytest.raises(TracecrfError, match=message):
            find_targets(**target)
    arguments = "record", "-o", tmp_path / "recording", "--cgroup", cgroup
    assert "needs bpftrace" in command(*arguments)[2]
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert "needs root" in command(*arguments)[2]
