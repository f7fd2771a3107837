"""Sums of in-process runs, for tests that need no tables."""

from dataclasses import replace

import numpy as np

from banditlib.evaluation.comparison import Comparison
from banditlib.evaluation.totals import totals
from tests.evaluation.coverage import FIXED, sums_of
from tests.worlds import local_run


def run_on(world, events, policies=FIXED, **settings):
    run = local_run(world.items, policies, score_all=True, **settings)
    choices = run.feed(events)
    metrics, pairs = sums_of(run, events)
    return run, choices, metrics, Comparison(totals(metrics), pairs)


def with_amounts(events, shift=0.0):
    """Each click becomes an amount of money."""
    return replace(events, reward=events.reward * np.random.default_rng(0).gamma(2, 10, len(events)) + shift)
