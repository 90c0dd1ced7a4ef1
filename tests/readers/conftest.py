import math
import tarfile
from pathlib import Path

import pytest
from backports import zstd

from tracecrf.readers.pipeline.scanning import Scanner
from tracecrf.readers.reading import read_traces


@pytest.fixture
def logs():
    return Path(__file__).with_name("logs")


@pytest.fixture(params=["interpreted", "compiled"])
def engine(request, monkeypatch):
    """Runs the scanners in one way, however much input they have seen."""
    monkeypatch.setattr(Scanner, "patience", math.inf if request.param == "interpreted" else 0)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "capture"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_traces(path, **options)

    return read


@pytest.fixture
def spell():
    """Each trace as `process: call call!ERROR ...`."""

    def spell(traces):
        calls = [traces.vocabulary[call] for call in traces.calls]
        if traces.errors is not None:
            errors = [traces.error_names[error] for error in traces.errors]
            calls = [f"{call}!{error}" if error else call for call, error in zip(calls, errors, strict=True)]
        bounds = zip(traces.processes, traces.offsets, traces.offsets[1:], strict=False)
        return [f"{process}: {' '.join(calls[start:stop])}" for process, start, stop in bounds]

    return spell


@pytest.fixture
def losses():
    """The lines of each record of lost calls."""
    return lambda traces: [skip.lines for skip in traces.skipped if skip.lost_calls]


@pytest.fixture
def near_the_limit():
    """Packs a file into a small archive, after a member that unpacks to 300 kB short of 1 GiB."""

    def pack(content):
        filler, member = tarfile.TarInfo(".git/filler"), tarfile.TarInfo("file")
        filler.size, member.size = (1 << 30) - 300 * 1024, len(content)
        zeros = zstd.compress(bytes(1 << 20)) * 1023 + zstd.compress(bytes(724 * 1024))
        rest = member.tobuf() + content + bytes(-len(content) % 512 + 1024)
        return zstd.compress(filler.tobuf()) + zeros + zstd.compress(rest)

    return pack
