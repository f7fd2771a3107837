from concurrent.futures import ThreadPoolExecutor

from banditlib.learning.loop import run_events
from tests.policies.harness import LABEL, start, state_of, world


def test_workers_in_several_threads_share_one_loop_and_nothing_else():
    items, events = world(1, count=20_000)

    def learn(_):
        run = start("hlinucb", items, shards=2, window=500)
        run.feed(events)
        return run

    with ThreadPoolExecutor(4) as threads:
        runs = list(threads.map(learn, range(4)))

    alone = learn(None)
    for run in runs:
        assert run.learner(LABEL)._compiled(run_events) is alone.learner(LABEL)._compiled(run_events)
        assert state_of(run) == state_of(alone)
        assert run.metrics.equals(alone.metrics)
