import hashlib
import socket
import time
from pathlib import Path

import pytest
import yaml

from tracecrf.datasets.loading import load_dataset
from tracecrf.errors import TracecrfError

CONTENT = b"100 1\n101 2\n" * 1000
SAVED = Path("cache/data/files/normal/a.int")


@pytest.fixture
def config(file_server, monkeypatch):
    monkeypatch.delenv("TRACECRF_DATA", raising=False)
    file_server.files["a.int"] = CONTENT
    download = {"url": f"{file_server.url}/a.int", "sha256": hashlib.sha256(CONTENT).hexdigest()}
    return {
        "source": "Our lab",
        "terms": "Ask first",
        "normal": "normal/*",
        "downloads": {"normal/a.int": download},
    }


def test_the_first_download_shows_source_and_terms(config, file_server, capsys):
    assert len(load_dataset("files", **config).traces) == 2
    assert "Source: Our lab\nTerms: Ask first" in capsys.readouterr().err
    load_dataset("files", **config)
    assert (capsys.readouterr().err, file_server.requests) == ("", ["a.int"])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"stop_after": 5000}, "cut short"),
        ({"files": {"a.int": CONTENT[::-1]}}, "wrong checksum"),
        ({"files": {}}, "HTTP 404"),
    ],
)
def test_a_bad_download_leaves_nothing(config, file_server, fault, message):
    vars(file_server).update(fault)
    with pytest.raises(TracecrfError, match=message):
        load_dataset("files", **config)
    assert list(SAVED.parent.iterdir()) == []


def test_offline_says_which_file_to_put_where(config):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = config["downloads"]["normal/a.int"]["url"] = f"http://127.0.0.1:{deaf.getsockname()[1]}/a.int"
        with pytest.raises(TracecrfError, match="no connection") as error:
            load_dataset("files", **config)
    assert f"get {url} yourself and save it as {SAVED.absolute()}" in str(error.value)


def test_a_damaged_file_is_replaced_only_in_our_own_folder(config, monkeypatch):
    SAVED.parent.mkdir(parents=True)
    SAVED.write_bytes(b"100 1\n")
    with monkeypatch.context() as patch:
        patch.setenv("TRACECRF_DATA", "cache/data")
        with pytest.raises(TracecrfError, match="wrong checksum: delete it"):
            load_dataset("files", **config)
    load_dataset("files", **config)
    assert SAVED.read_bytes() == CONTENT


def test_a_killed_download_leaves_no_file_that_passes_for_whole(config, file_server, start_training):
    Path("conf/data").mkdir(parents=True)
    Path("conf/data/files_too.yaml").write_text(yaml.safe_dump(config | {"name": "files"}))
    file_server.stop_after = 5000
    file_server.may_close.clear()
    process = start_training("--config-dir", "conf", "data=files_too")
    while not any(path.stat().st_size for path in SAVED.parent.glob("*")):
        assert process.poll() is None
        time.sleep(0.01)
    process.kill()
    process.wait()
    assert not SAVED.exists()
    file_server.stop_after = None
    assert len(load_dataset("files", **config).traces.calls) == 2000
