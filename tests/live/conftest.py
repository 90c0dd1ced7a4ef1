import signal

import pytest
from examples import fitted
from services import fit_logs, normal_logs


@pytest.fixture(autouse=True)
def hangups_arrive():
    """Under nohup, `watch` would go on ignoring them."""
    usual = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, usual)


@pytest.fixture(scope="session")
def stide(tmp_path_factory):
    path = tmp_path_factory.mktemp("stide") / "detector.safetensors"
    fitted("stide").save(path)
    return path


@pytest.fixture(scope="session")
def web(tmp_path_factory):
    """A detector that knows a service's programs and files."""
    folder = tmp_path_factory.mktemp("web")
    fit_logs(folder, normal_logs("web")).save(folder / "detector")
    return folder / "detector"
