"""The examples in the docstrings of the public functions, run in the order in which they build on each other."""

import doctest
import sys
from contextlib import chdir

import pytest

import banditlib
from tests.live.broker import free_port
from tests.service.running import records, started_service

WITHOUT_SPARK = ["generate", "ingest", "replay", "open_run", "report", "load_model", "experiment", "Bandit"]
WITH_SPARK = ["read_events", "score_frame", "decide_frame", "learn", "rollback", "erase"]


def example_of(name, **names):
    text = getattr(banditlib, name).__doc__
    return doctest.DocTestParser().get_doctest(text, {"banditlib": banditlib, **names}, name, None, None)


def run_examples(folder, functions, **names):
    with chdir(folder):
        for name in functions:
            failed, attempted = doctest.DocTestRunner(verbose=False).run(example_of(name, **names))
            assert failed == 0 < attempted, name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docstrings")
    run_examples(folder, WITHOUT_SPARK)
    return folder


def test_every_public_function_has_an_example_that_is_run():
    assert {*WITHOUT_SPARK, *WITH_SPARK, "serve", "BanditError"} == set(banditlib.__all__)


@pytest.mark.long
def test_the_examples_that_need_spark(folder, spark):
    run_examples(folder, WITH_SPARK, spark=spark)


@pytest.mark.long
def test_the_example_of_serve(folder):
    (call,) = example_of("serve").examples
    port = free_port()
    program = f"import banditlib; {call.source.replace('8000', str(port))}"
    with chdir(folder), started_service([sys.executable, "-c", program], port) as service:
        answer = service.rank().json()
        service.stop()
    assert [record["arm"] for record in records(folder / "traffic" / "decisions")] == [answer["arm"]]
