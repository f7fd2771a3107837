"""Running an experiment's trials in this process."""

from pathlib import Path

from banditlib.research.summary import summarise_rows
from banditlib.research.trials import plan_trials, run_trial, to_tables

REPOSITORY = Path(__file__).parents[2]


def run_in_process(file, data=None, **options):
    """The trials, and the tables `results` and `curves`."""
    trials = plan_trials(file, **options)
    loaded = trials[0].dataset.load(data)
    return trials, *to_tables([run_trial(trial, loaded) for trial in trials])


def summary_of(file, data=None, **options):
    return summarise_rows(run_in_process(file, data, **options)[1].to_pylist())


def small_simulation(**changes):
    data = {"events": 2_000, "users": 5, "items": 40, "observed": 6, "hidden": 2}
    policies = {"linucb": {}, "random": {}}
    return {"dataset": "simulation", "seed": [0, 1, 2], "shards": 1, "data": data, "policies": policies} | changes
