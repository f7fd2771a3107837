from collections import Counter

import pytest

from banditlib.cli import main
from banditlib.core.messages import ABTest
from banditlib.serving.http.arms import Arms
from banditlib.serving.http.messages import RankRequest, ServiceSettings
from tests.service.running import records, served
from tests.service.test_routes import make_run
from tests.serving.runs import CONTEXT, ITEM_IDS, StoredRun


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("arms"))


def arms_of(run, shares, name="main", exploration=0.0):
    unset = dict.fromkeys(("policy", "segment", "log", "kafka", "token"))
    test = ABTest.of(name, shares)
    return Arms(
        ServiceSettings(
            shared="", run=run, exploration=exploration, refresh_seconds=1, topic_prefix="", ab_test=test, **unset
        )
    )


def split(arms, users):
    return [arms.choose(user)[1]["arm"] for user in users]


def test_users_are_split_by_the_shares_and_anew_under_another_name(run):
    shares, users = {"control": 2, "ucb1": 7, "ucb1@0": 1}, range(20_000)
    first = split(arms_of(run, shares), users)
    assert Counter(first) == pytest.approx({"control": 4_000, "ucb1": 14_000, "ucb1@0": 2_000}, abs=200)
    assert split(arms_of(run, shares), [f"{user}.0" for user in users]) == first
    unmoved = sum(map(str.__eq__, first, split(arms_of(run, shares, "next"), users)))
    assert unmoved == pytest.approx(20_000 * (0.2**2 + 0.7**2 + 0.1**2), abs=300)


def test_a_word_for_no_user_is_split_as_anonymous_visits_are(run):
    assert set(split(arms_of(run, {"control": 1, "ucb1": 1}), ["undefined"] * 50)) == {"control", "ucb1"}


def test_where_users_are_clusters_an_id_picks_the_arm_and_the_features_pick_the_model(tmp_path):
    StoredRun(tmp_path).commit()
    arm, _ = arms_of(str(tmp_path), {"control": 1e-9, "@0": 1}).choose("a cookie")
    decision = arm.rank(RankRequest(user="a cookie", candidates=ITEM_IDS, features=CONTEXT))
    expected = arm.model.rank(None, ITEM_IDS, features=CONTEXT)
    assert (decision.record["user_id"], decision.scores) == (expected.record["user_id"], expected.scores)


def test_a_users_unit_never_changes(run):
    """A release that changed it would move users between the arms of running tests."""
    assert arms_of(run, {"control": 1, "ucb1": 1}).choose("u7")[1]["ab_unit"] == "8677dda8d5c85c04"


@pytest.mark.parametrize(
    ("name", "candidates", "chances"),
    [
        ("control", ["x", "y", "z"], {"x": 0.8, "y": 0.1, "z": 0.1}),
        ("control", None, {"a": 0.5, "b": 0.5}),
        ("random", ["x", "y"], {"x": 0.5, "y": 0.5}),
    ],
)
def test_a_baseline_records_how_often_it_chooses_each_item(run, name, candidates, chances):
    arm, _ = arms_of(run, {name: 1e9, "ucb1": 1}, exploration=0.3).choose("u")
    decisions = [arm.rank(RankRequest(user="u", candidates=candidates, k=2)) for _ in range(4_000)]
    assert {one.items[0]: one.probability for one in decisions} == pytest.approx(chances)
    firsts = Counter(one.record["item_id"] for one in decisions)
    assert {item: count / 4_000 for item, count in firsts.items()} == pytest.approx(chances, abs=0.04)
    assert all(len(set(one.items)) == 2 for one in decisions)


@pytest.mark.long
def test_every_worker_gives_a_user_the_same_arm_and_records_it(run, tmp_path):
    options = ["--log", tmp_path, "--workers", 2, "--exploration", 0, "--arm", "control=1", "--arm", "@0=3"]
    with served(run, *options) as service:
        answers = [service.rank(user=user, explain=True).json() for user in range(40)]
        whole = service.client.post("/rank", json={"exclude": ["b"]}).json()
        service.stop()
    assert whole["items"] == ["a"]
    assert [one["arm"] for one in answers] == split(arms_of(run, {"control": 1, "@0": 3}), range(40))
    assert {(one["arm"], one["items"][0]) for one in answers} == {("control", "a"), ("@0", "b")}
    assert all(sum(one["parts"][0].values()) == pytest.approx(one["scores"][0]) for one in answers)
    logged = {one["event_id"]: (one["ab_test"], one["arm"]) for one in records(tmp_path / "decisions")}
    assert logged == {one["event_id"]: ("main: control=0.25; @0=0.75", one["arm"]) for one in [*answers, whole]}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--arm ucb1=1", "at least two arms"),
        ("--arm ucb1 --arm control=1", "needs NAME=SHARE"),
        ("--arm ucb1=1 --arm ucb1=1", "names ucb1 twice"),
        ("--arm ucb1=0 --arm control=1", "must be a number above 0"),
        ("--arm ucb1=nan --arm control=1", "must be a number above 0"),
        ("--arm ucb2=1 --arm control=1", "has no policy 'ucb2'"),
        ("--arm ucb1@9=1 --arm control=1", "has the segments 0 to 0"),
        ("--arm ucb1=1 --arm control=1 --policy ucb1", "leave out --policy"),
        ("--arm random=1 --arm control=1 --exploration 5", "a number from 0 to 1"),
        ("--refresh-seconds inf", "at most a day"),
        ("--ab-test spring", "needs an --arm"),
    ],
)
def test_a_test_that_cannot_run_is_refused(run, tmp_path, capsys, options, cause):
    assert main(["serve", run, "--log", str(tmp_path), *options.split()]) != 0
    assert cause in capsys.readouterr().err
