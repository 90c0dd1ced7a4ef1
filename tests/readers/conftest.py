import math
from pathlib import Path

import pytest

from tracecrf.readers.formats.tables import delimited
from tracecrf.readers.pipeline.scanning import Scanner
from tracecrf.readers.reading import read_traces


@pytest.fixture
def logs():
    return Path(__file__).with_name("logs")


@pytest.fixture(params=["interpreted", "compiled"])
def engine(request, monkeypatch):
    monkeypatch.setattr(Scanner, "patience", math.inf if request.param == "interpreted" else 0)
    monkeypatch.setattr(delimited, "MANY_ROWS", math.inf if request.param == "interpreted" else 0)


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
