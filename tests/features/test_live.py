"""A live run that starts from nothing, and later gains a column and a category."""

import shutil
from types import SimpleNamespace

import pandas as pd
import pytest

import banditlib
from banditlib.cli import main
from banditlib.core.notices import Code
from banditlib.engines.opening import open_stored_run
from banditlib.live.log import LiveLog
from banditlib.serving.commits import describe
from tests.features.shop import ITEMS, PLANS, REGIONS, favourite, learn, means, scores, settings, visits
from tests.live.traffic import START, drop_file, reward
from tests.live.versions import notices, state
from tests.questions.reference import finding

FEWER, ALL = ["plan", "age"], ["plan", "age", "region"]
# The first visits are untypical, and nobody has the plan "pro" until the last batches.
BATCHES = [
    ([visit | {"age": 0.01} for visit in visits(3, plans=["free"])], FEWER),
    *((list(visits(count, count, PLANS[:2])), FEWER) for count in (100, 400, 1_600)),
    (list(visits(1_000, 3_200, PLANS[:2])), ALL),
    *((list(visits(1_000, first)), ALL) for first in (4_200, 5_200)),
]
BEFORE_REGION = 3


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """With a copy of the run after each batch."""
    root = tmp_path_factory.mktemp("features")
    for number, (events, names) in enumerate(BATCHES):
        learn(root, events, names)
        shutil.copytree(root / "run", root / str(number))
    return SimpleNamespace(root=root, run=root / "run", after=lambda number: root / str(number))


def greedy(run, **options):
    return banditlib.load_model(run, exploration=0, **options)


def last_segment(run):
    return int(banditlib.open_run(run).progress["segment"].max())


def test_context_is_used_from_the_first_day(history):
    model = greedy(history.after(BEFORE_REGION))
    assert [favourite(model, plan=plan).split()[0] for plan in PLANS[:2]] == PLANS[:2]
    _, age = describe(open_stored_run(history.after(BEFORE_REGION)), None).encoding.user_columns
    assert (age.mean, age.scale) == pytest.approx((40, 10), abs=1)


def test_a_column_and_a_category_are_added(history):
    model = greedy(history.run)
    assert [favourite(model, plan=plan, region=region) for plan in PLANS for region in REGIONS] == ITEMS
    features = banditlib.open_run(history.run).features
    assert set(features["category"].dropna()) == {*PLANS, *REGIONS}


def test_what_was_learnt_is_kept(history):
    segment = last_segment(history.after(BEFORE_REGION))
    before, after = greedy(history.run, segment=segment), greedy(history.run, segment=segment + 1)
    assert scores(after, plan="free", region="north").tolist() != scores(before, plan="free").tolist()
    for user in (None, "u1", "u2"):
        for plan in PLANS[:2]:
            expected = means(before, user, ITEMS, plan=plan, age=40)
            assert means(after, user, ITEMS, plan=plan, age=40) == pytest.approx(expected, abs=0.06)


def test_a_feature_that_is_sent_and_not_used_is_counted(history):
    counted = notices(banditlib.open_run(history.run))
    assert counted[Code.UNUSED_FEATURE, "region"] == sum(len(events) for events, names in BATCHES if names == FEWER)
    assert "region" in finding(banditlib.report(history.after(BEFORE_REGION)), Code.UNUSED_FEATURE)


def test_a_loaded_model_follows(history, tmp_path):
    shutil.copytree(history.after(0), tmp_path / "run")
    model = greedy(tmp_path / "run")
    shutil.copytree(history.run, tmp_path / "run", dirs_exist_ok=True)
    assert model.refresh()
    visitor = {"user": "u1", "plan": "pro", "region": "south"}
    assert scores(model, **visitor).tolist() == scores(greedy(history.run), **visitor).tolist()


def test_a_replay_of_the_run_reproduces_it(history, tmp_path):
    banditlib.replay(history.run, tmp_path / "again", config=settings(history.root, ALL, learn_from="all"))
    assert state(tmp_path / "again") == state(history.run)


def test_a_rollback_undoes_what_was_learnt_since(history, tmp_path):
    run, earlier = shutil.copytree(history.run, tmp_path / "run"), history.after(BEFORE_REGION)
    assert main(["rollback", str(run), "--to", str(last_segment(earlier))]) == 0
    assert scores(greedy(run), "u1", plan="plus").tolist() == scores(greedy(earlier), "u1", plan="plus").tolist()
    learnt = banditlib.learn(settings(history.root, FEWER), run, drain=True)
    assert learnt.features.equals(banditlib.open_run(earlier).features)


def test_a_kill_after_a_revision_changes_nothing(history, tmp_path, monkeypatch, engine):
    store = LiveLog._store

    def dies_after_a_revision(log, *given):
        if log._log.segments[-1].revises:
            raise banditlib.BanditError("killed")
        return store(log, *given)

    for events, names in BATCHES[:2]:
        with monkeypatch.context() as patch, pytest.raises(banditlib.BanditError, match="killed"):
            patch.setattr(LiveLog, "_store", dies_after_a_revision)
            learn(tmp_path, events, names, engine)
        banditlib.learn(settings(tmp_path, names), tmp_path / "run", drain=True, engine=engine)
    assert state(tmp_path / "run") == state(history.after(1))


@pytest.mark.parametrize("job", ["learn", "replay"])
def test_start_from_gains_a_column(history, tmp_path, job):
    events, start = list(visits(1_500, 10_000, PLANS[:2])), str(history.after(BEFORE_REGION))
    if job == "learn":
        learn(tmp_path, events, ALL, start_from=start)
    else:
        config = settings(tmp_path, ALL, start_from=start, learn_from="all")
        banditlib.replay(pd.DataFrame(events), tmp_path / "run", config=config)
    model = greedy(tmp_path / "run")
    assert [favourite(model, plan=plan, region=region) for plan in PLANS[:2] for region in REGIONS] == ITEMS[:4]
    learnt = sum(len(batch) for batch, _ in BATCHES[: BEFORE_REGION + 1]) + len(events)
    assert banditlib.open_run(tmp_path / "run").item_state["updates"].sum() == learnt


def test_until_it_settles_a_value_of_another_kind_counts_as_missing(tmp_path):
    learn(tmp_path, visits(200), FEWER)
    run = learn(tmp_path, [visit | {"age": "old"} for visit in visits(5, 200)], FEWER)
    assert (len(run.events), notices(run)[Code.MISSING_FEATURE, "age"]) == (205, 5)


@pytest.fixture
def settles_early(monkeypatch):
    monkeypatch.setattr("banditlib.formats.table.revising._LAST_GAP", 1_000)


def kinds(run):
    return [type(one).__name__ for one in describe(open_stored_run(run), None).encoding.user_columns]


def test_a_new_column_is_not_fitted_on_its_first_few_values(tmp_path):
    for first, count in ((0, 1_000), (1_000, 1_000)):
        learn(tmp_path, visits(count, first), ["plan"])
    learn(tmp_path, [visit | {"age": 0.01} for visit in visits(3, 2_000)], FEWER)
    run = learn(tmp_path, visits(600, 2_003), FEWER)
    _, age = describe(open_stored_run(run.path), None).encoding.user_columns
    assert (age.mean, age.scale) == pytest.approx((40, 10), abs=1.5)


def test_a_number_that_turns_out_to_be_text_changes_its_kind(tmp_path):
    learn(tmp_path, [visit | {"plan": 0} for visit in visits(300)], FEWER)
    learn(tmp_path, visits(1_500, 300), FEWER)
    assert kinds(tmp_path / "run") == ["Categorical", "Numeric"]


def test_the_settings_change_the_kind_of_a_settled_feature(tmp_path, settles_early):
    for first, count in ((0, 300), (300, 1_200)):
        learn(tmp_path, [visit | {"plan": PLANS.index(visit["plan"])} for visit in visits(count, first)], FEWER)
    table = settings(tmp_path, FEWER)["table"] | {"categorical": ["plan"]}
    run = learn(tmp_path, visits(2_100, 1_500), FEWER, table=table)
    assert (kinds(run.path), len(run.events)) == (["Categorical", "Numeric"], 3_600)


def test_a_number_that_was_constant_until_it_settled_is_fitted_again(tmp_path, settles_early):
    for first, count in ((0, 300), (300, 1_200)):
        learn(tmp_path, [visit | {"price": [0] * len(ITEMS)} for visit in visits(count, first)], FEWER)
    for first, count in ((1_500, 200), (1_700, 4_000)):
        run = learn(tmp_path, visits(count, first), FEWER)
    cheap, dear = (scores(greedy(run), price=price, plan="pro").mean() for price in (10, 30))
    assert cheap - dear == pytest.approx(20 / 70, abs=0.08)
    assert notices(run)[Code.FAR_FEATURE, "price"] == 200 * len(ITEMS)


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.long
def test_a_start_whose_rewards_all_come_late_learns_its_context(history, tmp_path, is_warm):
    live = settings(tmp_path, ALL)["live"] | {"rewards": {"folder": str(tmp_path / "rewards")}, "wait_seconds": 50}
    more = {"live": live} | ({"start_from": str(history.run)} if is_warm else {})
    clicks = []
    for first in range(100_000, 105_000, 1_000):
        drop_file(tmp_path / "rewards", f"{first}.jsonl", clicks)
        events = list(visits(1_000, first))
        run = learn(tmp_path, [event | {"reward": 0} for event in events], ALL, **more)
        clicks = [reward(one["event_id"], one["timestamp"] - START + 500) for one in events if one["reward"]]
    found = means(greedy(run), None, ITEMS, plan="pro", region="north", age=40)
    assert found["pro north"] > found["free south"] + 0.35


def test_a_policy_that_cannot_gain_a_feature_says_so(tmp_path):
    with pytest.raises(banditlib.BanditError, match="linucb-disjoint cannot gain or refit the user feature 'plan'"):
        learn(tmp_path, visits(3), FEWER, policies={"linucb-disjoint": {}})


@pytest.mark.long
def test_a_frame_gets_the_scores_of_rank(history, spark):
    visitor = {"plan": "pro", "age": 40.0, "region": "north"}
    expected = scores(greedy(history.run), "u1", **visitor).tolist()
    listed = spark.createDataFrame([visitor | {"user_id": "u1", "candidates": ITEMS, "price": [20.0] * len(ITEMS)}])
    assert banditlib.score_frame(history.run, listed).first().scores == pytest.approx(expected)
    single = spark.createDataFrame([visitor | {"user_id": "u1", "item_id": ITEMS[0], "price": 20}])
    assert banditlib.score_frame(history.run, single).first().score == pytest.approx(expected[0])
