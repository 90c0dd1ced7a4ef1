"""No output destroys a file that we did not write."""

import json
import os
import stat
from pathlib import Path

import pytest

from tracecrf.atomic import write_atomically
from tracecrf.detection import scanning
from tracecrf.errors import TracecrfError
from tracecrf.evaluation.report import report
from tracecrf.evaluation.results import Sweep, load_finished

pytestmark = pytest.mark.usefixtures("own_folders")
SAVED = Path(__file__).parent / "detection/saved"
MINE = '{"model": "mine", "name": "mine"}\n'


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.fixture
def sweep(small):
    return ["-m", *small, "hydra.sweep.dir=sweep"]


@pytest.mark.parametrize("page", ["first.log", "link", "empty.log", "detector", "index.html", ".", "no/page"])
def test_a_page_replaces_no_other_file(command, attack_log, monkeypatch, page):
    Path("first.log").write_bytes(attack_log.read_bytes())
    Path("link").symlink_to("first.log")
    Path("empty.log").touch()
    Path("detector").write_bytes((SAVED / "nb-1.safetensors").read_bytes())
    Path("index.html").write_text("<!doctype html>\n<title>Mine</title>")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.delattr(scanning, "read_traces")
    status, _, messages = command("scan", "detector", "--html", page, attack_log, "./empty.log")
    [line] = messages.splitlines()
    assert (status, page in line) == (2, True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_our_page_is_replaced_and_keeps_its_mode_and_symlink(command, detector, attack_log):
    Path("page.html").symlink_to("real.html")
    assert command("scan", detector, attack_log, "--html", "page.html")[0] == 1
    Path("real.html").chmod(0o600)
    assert command("scan", detector, attack_log.rename("later.log"), "--html", "page.html")[0] == 1
    assert Path("page.html").is_symlink()
    assert (mode("real.html"), "later.log" in Path("real.html").read_text()) == (0o600, True)


def test_a_pipe_is_written_to_and_stays(command, detector, attack_log):
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        assert command("scan", detector, attack_log, "--html", "pipe")[0] == 1
        assert pipe.read().startswith(b"<!doctype html>")
    assert Path("pipe").is_fifo()


def test_a_device_is_written_to_and_stays():
    screen, terminal = os.openpty()
    with os.fdopen(screen, "rb", 0) as shown, os.fdopen(terminal):
        write_atomically(Path(os.ttyname(terminal)), "page")
        assert shown.read(4) == b"page"


@pytest.mark.parametrize(
    "name", ["metrics.json", "run.json", "predictions.csv", "detector.safetensors", ".lock"]
)
def test_a_run_refuses_a_folder_with_another_file_in_its_way(train, small, name):
    Path(name).write_text(MINE)
    result = train(*small, "data.normal=absent", "hydra.run.dir=.")  # Refused before the data is read.
    [line] = result.err.splitlines()
    assert (result.code, name in line, Path(name).read_text()) == (2, True, MINE)


def test_a_run_leaves_other_files_alone(train, small):
    Path("run/.partial").mkdir(parents=True)
    mine = [Path("run", name) for name in (".partial/metrics.json", "traceback.txt", "failure.json")]
    for path in mine:
        path.write_text(MINE)
    assert train(*small, "hydra.run.dir=run").code == 0
    assert [path.read_text() for path in mine] == [MINE] * 3
    assert len(Sweep.load(Path("run")).finished) == 1


def test_a_run_replaces_an_earlier_one_and_keeps_modes_and_symlinks(train, small):
    train(*small, "hydra.run.dir=run")
    Path("run/detector.safetensors").write_bytes((SAVED / "nb-1.safetensors").read_bytes())
    for name in ("detector.safetensors", "metrics.json"):
        Path("run", name).rename(name).chmod(0o640)
        Path("run", name).symlink_to(f"../{name}")
    assert train(*small, "seed=1", "hydra.run.dir=run").code == 0
    assert (
        load_finished(Path("run")).config["seed"] == json.loads(Path("metrics.json").read_text())["seed"] == 1
    )
    assert (mode("metrics.json"), mode("detector.safetensors")) == (0o640, 0o640)
    assert Path("run/detector.safetensors").is_symlink()


@pytest.mark.parametrize("name", ["failure.json", "traceback.txt", "metrics.json"])
def test_a_job_leaves_other_files_in_a_folder_that_the_user_named(train, sweep, name):
    Path("sweep/mine").mkdir(parents=True)
    Path("sweep/mine", name).write_text(MINE)
    assert train(*sweep, "hydra.sweep.subdir=mine").code == 2
    assert Path("sweep/mine", name).read_text() == MINE


def test_a_report_replaces_only_a_report(train, small, capsys):
    train(*small, "hydra.run.dir=run")
    report(Path("run"))
    for path in Path("run").glob("report.*"):
        ours = path.read_bytes()
        path.write_text(MINE)
        with pytest.raises(TracecrfError, match=f"will not replace {path}"):
            report(Path("run"))
        assert path.read_text() == MINE
        path.write_bytes(ours)
    report(Path("run"))
    assert capsys.readouterr().out.count("Report: ") == 2


@pytest.mark.parametrize("name", ["hydra.yaml", "config.yaml", "overrides.yaml"])
def test_a_run_leaves_the_record_of_another_hydra_program(train, small, name):
    (path := Path("run/.hydra", name)).parent.mkdir(parents=True)
    path.write_text(MINE)
    assert train(*small, "hydra.run.dir=run").code == 2
    assert (list(Path("run").rglob("*.*")), path.read_text()) == ([path.parent, path], MINE)


@pytest.mark.parametrize("name", ["sweep.json", "multirun.yaml", "report.md", "report.html"])
def test_a_sweep_refuses_its_folder_before_any_job_starts(train, sweep, name):
    (path := Path("sweep", name)).parent.mkdir()
    path.write_text(MINE)
    assert train(*sweep).code == 2
    assert (list(Path("sweep").iterdir()), path.read_text()) == ([path], MINE)
