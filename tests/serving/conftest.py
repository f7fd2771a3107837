import pytest

from tests.serving.runs import StoredRun


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """Two commits of hLinUCB, for tests that only read."""
    return StoredRun(tmp_path_factory.mktemp("stored")).commit().commit(users=3)
