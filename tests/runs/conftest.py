import pytest


@pytest.fixture(autouse=True)
def _in_own_folders(own_folders):
    pass
