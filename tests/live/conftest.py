import pytest
from examples import fitted


@pytest.fixture(scope="session")
def stide(tmp_path_factory):
    path = tmp_path_factory.mktemp("stide") / "detector.safetensors"
    fitted("stide").save(path)
    return path
