import pytest
from hypothesis import settings

from banditlib.storage.session import spark_session

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def spark():
    with spark_session("local[2]") as session:
        yield session
