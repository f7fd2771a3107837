import pytest
from hypothesis import settings

from banditlib.storage.session import spark_session

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With two test processes, one has the only Spark session, and each kernel is compiled where it is used."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("spark" if "spark" in item.fixturenames else "plain"))


@pytest.fixture(scope="session")
def spark():
    with spark_session("local[2]") as session:
        yield session
