import pytest

from banditlib.core.errors import BanditError
from banditlib.research.trials import plan_trials
from tests.research.trials import REPOSITORY, small_simulation

PAPER = REPOSITORY / "conf" / "paper"


@pytest.mark.parametrize("file", sorted(PAPER.rglob("*.toml")), ids=lambda file: str(file.relative_to(PAPER)))
def test_every_shipped_file_is_valid_and_keeps_tuning_seeds_apart(file):
    seeds = {trial.config.seed[0] for trial in plan_trials(file)}

    assert len(seeds) > 1
    assert all((seed >= 100) == (file.parent.name == "tuning") for seed in seeds)


def test_a_study_inherits_what_it_does_not_set_and_expands_its_lists():
    study = {"max_seeds": 2, "window": [10, 20], "data": {"hide": ["top", "bottom"]}}

    trials = plan_trials(small_simulation(studies={"more": study}), {"shards": 3, "window": 5, "seed": [7, 8, 9]})

    main, more = trials[:3], trials[3:]
    assert [(trial.config.seed, trial.config.window) for trial in main] == [((7,), 5), ((8,), 5), ((9,), 5)]
    found = [(trial.dataset.hide, trial.config.window, *trial.config.seed) for trial in more]
    assert found == [(hide, window, seed) for hide in ("top", "bottom") for window in (10, 20) for seed in (7, 8)]
    assert {(trial.config.shards, trial.dataset.events, len(trial.variants)) for trial in more} == {(3, 2_000, 2)}


def test_chosen_policies_keep_the_files_settings_and_run_only_the_main_study():
    [trial] = plan_trials(PAPER / "synthetic.toml", {"seed": 4}, ["linucb", "ucb1"])

    assert [(variant.label, variant.policy.alpha) for variant in trial.variants] == [("linucb", 0.1), ("ucb1", 1.0)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": "lastfn"}, "unknown dataset 'lastfn'; did you mean 'lastfm'"),
        ({"windw": 5}, "unknown setting 'windw'; did you mean 'window'"),
        ({"data": {"event": 5}}, "data: unknown setting 'event'; did you mean 'events'"),
        ({"data": {"items": 5}}, "items must be at least pool_size"),
        ({"window": []}, "window: a sweep needs at least one value"),
        ({"reference": "pts"}, "'pts' is not one of the study's policies"),
        ({"studies": {"a/b": {}}}, "studies.a/b: use letters"),
        ({"studies": {"wide": {"shards": 0}}}, "studies.wide: shards: input should be greater"),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(changes, message):
    with pytest.raises(BanditError, match=message):
        plan_trials(small_simulation(**changes))


def test_a_runs_configuration_is_not_an_experiment():
    with pytest.raises(BanditError, match="is not an experiment: it needs dataset"):
        plan_trials({"window": 5})


def test_a_repeat_is_refused_however_long_the_sweep():
    with pytest.raises(BanditError, match="window: a sweep needs at least one value, and none twice"):
        plan_trials({"dataset": "simulation", "window": [*range(1, 301), 300]})
