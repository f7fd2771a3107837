import gc
import uuid

import pytest
from hypothesis import settings

from banditlib.engines.opening import open_engine

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    """Bytes stay out of test ids. They may hold a clock, as gzip's do, and both test processes must agree on ids."""
    return argname if isinstance(val, bytes) else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of two test processes, one has the only Spark session. The other files go to whichever is free.

    Spark's tests run backwards, so that the two seldom compile the same policy at once.
    """
    on_spark, plain = [], []
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        uses_spark = "spark" in item.fixturenames or parameters.get("engine") == "spark"
        item.add_marker(pytest.mark.xdist_group("spark" if uses_spark else item.module.__name__))
        (on_spark if uses_spark else plain).append(item)
    items[:] = sorted(on_spark, key=lambda item: item.path, reverse=True) + plain


def pytest_collection_finish():
    """The imports leave millions of objects, which the collector would walk again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def spark():
    from banditlib.engines.spark.session import start_spark

    session = start_spark("local[2]")
    for setting in ("spark.sql.shuffle.partitions", "spark.databricks.delta.snapshotPartitions"):
        session.conf.set(setting, 2)  # For the tests' own queries, which would otherwise run 200 or 50 tasks.
    return session


@pytest.fixture
def traffic_goes_on(monkeypatch):
    """A drain then leaves the last impressions waiting, as it does when their times are the present."""
    monkeypatch.setattr("banditlib.live.log.LiveLog.end_pause", lambda *_: None)


@pytest.fixture(params=["embedded", pytest.param("spark", marks=pytest.mark.long)])
def engine(request):
    """A test that takes this runs on the embedded engine, and `make test-long` repeats it on Spark."""
    if request.param == "spark":
        request.getfixturevalue("spark")
    return request.param


@pytest.fixture
def runner(engine):
    """The engine itself, where `engine` is its name."""
    with open_engine(engine) as opened:
        yield opened


@pytest.fixture
def remote(spark, tmp_path):
    """A name for `tmp_path` that only Spark can open. Hadoop's view file system stands for a cluster's."""
    host = uuid.uuid4().hex  # Hadoop keeps one file system for each.
    link = f"fs.viewfs.mounttable.{host}.link./tmp"
    spark.conf.set(link, tmp_path.as_uri())
    yield f"viewfs://{host}/tmp"
    spark.conf.unset(link)
