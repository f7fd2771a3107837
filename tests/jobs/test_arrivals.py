import threading

from banditlib.store.listing import Source
from banditlib.training.replay import Arrivals


def arrivals(*looks):
    """Each look is {name: size}."""
    listings = iter([[file(name, size) for name, size in look.items()] for look in looks])
    return Arrivals(lambda: next(listings), 0, threading.Event())


def file(name, size):
    return Source(f"/in/{name}", size, modified=size)


def test_the_engines_sight_of_a_file_counts_as_the_first_look():
    found = arrivals({"a": 5})
    assert found.settled([file("a", 5)]) == [file("a", 5)]
    assert found.held_back == []


def test_a_growing_file_is_waited_for_and_holds_back_those_after_it():
    found = arrivals({"a": 6, "b": 1}, {"a": 7, "b": 1}, {"a": 7, "b": 1})
    assert found.settled([file("a", 5), file("b", 1)]) == [file("a", 7), file("b", 1)]


def test_files_before_a_growing_one_do_not_wait_for_it():
    found = arrivals({"a": 5, "b": 2}, {"a": 5, "b": 2})
    assert found.settled([file("a", 5), file("b", 1)]) == [file("a", 5)]
    assert found.held_back == [file("b", 2)]
    assert found.settled([]) == [file("a", 5), file("b", 2)]


def test_a_file_that_came_after_the_engine_looked_keeps_its_place_in_the_order():
    found = arrivals({"a": 3, "b": 1}, {"a": 3, "b": 1})
    assert found.settled([file("b", 1)]) == []
    assert found.settled([file("a", 3)]) == [file("a", 3), file("b", 1)]


def test_an_empty_file_holds_back_later_ones_and_is_named_once(caplog):
    found = arrivals(*[{"a": 0, "b": 1}] * 2)
    with caplog.at_level("INFO", "banditlib"):
        assert found.settled([file("b", 1)]) == found.settled([]) == []
    assert caplog.messages == ["/in/a is empty, so it and any files after it are waiting"]
