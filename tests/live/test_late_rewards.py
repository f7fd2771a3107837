"""A reward counts whenever it comes within the attribution, however soon its impression was learnt."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import banditlib
from banditlib.formats.table.rewards import BEYOND_LIMITS
from banditlib.live.join import LATE_REWARD
from banditlib.live.joiner import UNDONE_REWARD
from banditlib.store.local import LocalTables
from banditlib.store.snapshot import open_snapshot
from tests.live.traffic import START, as_learnt, as_sent, drop_file, impression, reward, split_rewards, visits
from tests.live.versions import served, state
from tests.questions.reference import finding

HOUR = 3_600


class Streams:
    def __init__(self, root, policies=None, live=None, **config):
        self.root, self._files = root, 0
        sources = {name: {"folder": str(root / name)} for name in ("impressions", "rewards")}
        for name in sources:
            (root / name).mkdir(parents=True)
        self.config = {"policies": policies or {"ucb1": {}}, "live": sources | (live or {})} | config

    def send(self, impressions=(), rewards=()):
        self._files += 1
        for name, messages in (("rewards", rewards), ("impressions", impressions)):
            drop_file(self.root / name, f"{self._files}.jsonl", messages)

    def learn(self, impressions=(), rewards=(), **options):
        self.send(impressions, rewards)
        return banditlib.learn(self.config, self.root / "run", drain=True, **options)


def codes(run):
    return {one["code"] for one in banditlib.report(run)["findings"]}


def timely_and_late(root, sent, **settings):
    """Two runs of the same events. In the second, two rewards in three come after their impressions were learnt."""
    impressions, clicks = split_rewards(sent)
    timely, late = Streams(root / "timely", **settings), Streams(root / "late", **settings)
    late.learn(impressions, clicks[::3])
    late.learn(rewards=clicks[1::3])
    return timely.learn(impressions, clicks), late.learn(rewards=clicks[2::3] + clicks[:5]), late.config


@pytest.mark.parametrize("shards", [1, 2])
def test_sums_get_what_they_would_have_got_at_once_and_a_replay_gives_the_same_bits(tmp_path, shards):
    sent = list(visits(400))
    timely, late, config = timely_and_late(tmp_path, sent, policies={"ucb1": {}, "linucb-disjoint": {}}, shards=shards)

    assert late.events["reward"].tolist() == [event["reward"] for event in sent]
    assert served(late, "ucb1") == served(timely, "ucb1")
    for found, expected in zip(served(late, "linucb-disjoint"), served(timely, "linucb-disjoint"), strict=True):
        assert found == pytest.approx(expected, abs=0.02)
    assert late.user_state["logged_reward"].equals(timely.user_state["logged_reward"])
    assert banditlib.report(late)["logged_ctr"] == banditlib.report(timely)["logged_ctr"]
    assert len(late.rejects) == 5
    assert "66." in finding(banditlib.report(late), "late_rewards")
    assert state(banditlib.replay(late, config=config).path) == state(late.path)


def test_the_default_policy_ends_near_where_it_would_have(tmp_path):
    sent = [event | {"user_id": None} for event in visits(3_000)]
    timely, late, config = timely_and_late(tmp_path, sent, policies={"hlinucb-pooled": {}})
    found, expected = ([served(run, None)[0][f"item-{number}"] for number in range(12)] for run in (late, timely))
    np.testing.assert_allclose(found, expected, atol=0.05)
    assert state(banditlib.replay(late, config=config).path) == state(late.path)


def test_fixed_policies_slices_and_outcomes_count_them_exactly(tmp_path):
    sent = [
        event | {"mine": event["candidates"][n % 2], "device": "ab"[n % 3 > 0]} for n, event in enumerate(visits(400))
    ]
    impressions, clicks = split_rewards(sent)
    clicks = [click | {"revenue": number % 7} for number, click in enumerate(clicks)]
    policies = {"mine": {"type": "fixed", "choice": "mine"}}
    settings = {"policies": policies, "slices": ["device"], "table": {"outcomes": ["revenue"]}}
    timely, late = Streams(tmp_path / "timely", **settings), Streams(tmp_path / "late", **settings)
    late.learn(impressions, clicks[::2])

    found, expected = (
        banditlib.report(late.learn(rewards=clicks[1::2])),
        banditlib.report(timely.learn(impressions, clicks)),
    )

    for path in (["policies"], ["slices", "device", "a", "policies"], ["outcomes", "revenue", "policies"]):
        one, other = found, expected
        for key in [*path, "mine"]:
            one, other = one[key], other[key]
        assert [one[key] for key in ("ctr", "ctr_low", "clicks")] == pytest.approx(
            [other[key] for key in ("ctr", "ctr_low", "clicks")]
        )


def test_spark_stores_the_same_and_reads_events_with_their_last_rewards(spark, tmp_path):
    impressions, clicks = split_rewards(visits(100))
    runs = []
    for engine in ("embedded", "spark"):
        streams = Streams(tmp_path / engine, table={"combine_rewards": "sum"})
        streams.learn(impressions, clicks[::2], engine="embedded")
        streams.learn(rewards=clicks[1::2], engine=engine)
        runs.append(streams.learn(rewards=[click | {"reward": 2} for click in clicks[:6]], engine=engine))

    assert state(runs[0].path) == state(runs[1].path)
    frame = banditlib.read_events(runs[1], spark).orderBy("timestamp").toPandas()
    assert frame["reward"].tolist() == runs[0].events["reward"].tolist()
    assert frame["reward"].sum() == len(clicks) + 12


@pytest.mark.long
def test_they_count_where_only_spark_reaches_the_run(remote, tmp_path):
    sent = list(visits(100))
    impressions, clicks = split_rewards(sent)
    streams = Streams(tmp_path)
    for messages in ((impressions, clicks[::2]), ((), clicks[1::2])):
        streams.send(*messages)
        banditlib.learn(streams.config, f"{remote}/run", drain=True)
    assert as_learnt(banditlib.open_run(tmp_path / "run")) == as_sent(sent)


def test_a_stalled_stream_holds_learning_is_reported_and_ends_with_the_true_rate(tmp_path):
    sent = list(visits(4_000))
    impressions, clicks = split_rewards(sent)
    on_time = [click for click in clicks if click["timestamp"] < START + 1_000]
    streams = Streams(tmp_path)

    stalled = streams.learn(impressions, on_time)
    assert 980 < len(stalled.events) <= 1_000
    assert "though at least 2," in finding(banditlib.report(stalled), "stalled_rewards")

    run = streams.learn(rewards=clicks[len(on_time) :])
    assert as_learnt(run) == as_sent(sent)
    assert not codes(run) & {"stalled_rewards", "late_rewards", "lost_rewards"}


@pytest.mark.parametrize(("delay", "least", "most"), [(1, 2, 6), (100, 200, 450)])
def test_the_wait_is_as_long_as_most_rewards_take(tmp_path, traffic_goes_on, delay, least, most):
    rng = np.random.default_rng(0)
    impressions = [impression(second, second) for second in range(3_000)]
    clicks = [reward(second, second + rng.exponential(delay)) for second in range(0, 3_000, 3)]
    streams = Streams(tmp_path)
    for first in range(0, 3_000, 1_000):
        come = [click for click in clicks if first <= click["timestamp"] - START < first + 1_000]
        run = streams.learn(impressions[first : first + 1_000], come)
    assert least <= 3_000 - len(run.events) <= most


def test_a_pause_ends_the_wait_of_a_job_that_stays(tmp_path, monkeypatch):
    monkeypatch.setattr("banditlib.live.job.IDLE_SECONDS", 0.1)
    streams, stop = Streams(tmp_path, live={"wait_seconds": 0.5}, poll_seconds=0.05), threading.Event()
    model = banditlib.load_model(streams.learn())
    with ThreadPoolExecutor() as pool:
        job = pool.submit(banditlib.learn, streams.config, tmp_path / "run", stop=stop)
        streams.send([model.rank("u", ["a", "b"]).record])
        deadline = time.monotonic() + 60
        while model.segment < 2 and not job.done() and time.monotonic() < deadline:
            model.refresh()
            time.sleep(0.05)
        stop.set()
    assert job.result().progress[["name", "events"]].to_numpy().tolist()[1:] == [["batch 0", 0], ["pause", 1]]


def test_a_drain_leaves_what_is_still_young(tmp_path):
    streams = Streams(tmp_path, live={"wait_seconds": 600})
    assert len(streams.learn([impression("now", time.time() - START)]).events) == 0


def test_lost_rewards_are_judged_as_a_share_of_the_rewards(tmp_path):
    impressions = [impression(number, number) for number in range(3_000)]
    clicks = [reward(number, number + (2 * HOUR if number < 300 else 1)) for number in range(0, 3_000, 100)]
    run = Streams(tmp_path, live={"attribution_hours": 1}).learn(
        impressions, [*clicks, reward("stray", 5), reward("other", 9)]
    )
    assert run.rejects["reason"].tolist() == [LATE_REWARD] * 3
    assert finding(banditlib.report(run), "many_lost_rewards") == (
        "15.6% of the 32 rewards are not in the figures: 3 came over 1 h after their impression "
        "and 2 have no impression."
    )


def test_a_reward_that_is_ahead_of_its_impression_is_not_lost(tmp_path):
    streams = Streams(tmp_path)
    streams.learn([impression("first", 0), impression("last", 5 * HOUR)], [reward("delayed", 12)])
    run = streams.learn([impression("delayed", 10)])
    assert run.events["reward"].sum() == 1
    assert not codes(run) & {"lost_rewards", "many_lost_rewards"}


def test_limits_hold_for_late_rewards(tmp_path):
    found = {}
    for rule in ("clip", "reject"):
        streams = Streams(tmp_path / rule, table={"reward_max": 5, "beyond_limits": rule, "combine_rewards": "sum"})
        streams.learn([impression("a", 0), impression("b", 1)], [reward("a", 1, 4)])
        run = streams.learn(rewards=[reward("a", 50, 3), reward("b", 50, 2)])
        found[rule] = run.events["reward"].tolist(), run.rejects["reason"].tolist(), run.progress["logged_reward"].sum()
    assert found == {"clip": ([5, 2], [], 7), "reject": ([4, 2], [BEYOND_LIMITS], 6)}


def test_a_rollback_undoes_late_rewards_and_refuses_those_of_undone_events(tmp_path):
    streams = Streams(tmp_path)
    good = streams.learn([impression("good", 0), impression("also good", 1, item="b")])
    before, version = state(good.path), len(good.progress) - 1
    streams.learn([impression("bad", 100)], [reward("good", 90)])

    assert state(banditlib.rollback(tmp_path / "run", version).path) == before
    run = streams.learn(rewards=[reward("bad", 200), reward("also good", 200)])

    assert run.rejects[["detail", "reason"]].to_numpy().tolist() == [["bad", UNDONE_REWARD]]
    assert banditlib.load_model(run, exploration=0).rank(None, ["a", "b"]).items == ["b"]
    assert state(banditlib.replay(run, config=streams.config).path) == state(run.path)


def test_traffic_that_tails_off_is_no_stall(tmp_path):
    impressions, clicks = split_rewards(visits(2_000))
    streams = Streams(tmp_path)
    streams.send([*impressions, *(impression(f"night {n}", 2_000 + 600 * n) for n in (1, 2, 3))], clicks[:-500])
    assert "stalled_rewards" in codes(streams.learn())
    run = streams.learn(rewards=clicks[-500:])
    assert len(run.events) == 2_003
    assert "stalled_rewards" not in codes(run)


def test_rewards_with_wrong_ids_are_reported_though_nothing_follows_them(tmp_path):
    streams = Streams(tmp_path)
    streams.learn([impression("shown", 0)])
    assert "many_lost_rewards" in codes(streams.learn(rewards=[reward("misspelt", 1)]))


def test_a_reward_moves_to_its_own_item_when_the_rest_of_its_page_comes(tmp_path):
    streams = Streams(tmp_path)
    streams.learn([impression("page", 0, item="a")], [reward("page", 1) | {"item_id": "b"}])
    run = streams.learn([impression("page", 0, item="b")])
    assert run.events[["item_id", "reward"]].to_numpy().tolist() == [["a", 0], ["b", 1]]
    assert run.progress["logged_reward"].sum() == 1


def test_a_shorter_attribution_rejects_nothing_that_has_counted(tmp_path):
    streams = Streams(tmp_path)
    streams.learn([impression("slow", 0), impression("next", 3 * HOUR)], [reward("slow", 2 * HOUR)])
    streams.config["live"]["attribution_hours"] = 1
    run = streams.learn([impression("last", 9 * HOUR)])
    assert (run.events["reward"].sum(), len(run.rejects)) == (1, 0)


def test_they_keep_their_slots_and_propensities_in_a_segment_without_events(tmp_path):
    sent = [event | {"slot": 1 + n % 2, "mine": event["item_id"]} for n, event in enumerate(visits(2_000))]
    settings = {"policies": {"mine": {"type": "fixed", "choice": "mine"}}, "table": {"position": "slot"}}
    timely, late, _ = timely_and_late(tmp_path, sent, **settings)
    found, expected = banditlib.report(late), banditlib.report(timely)

    for slot in ("1", "2"):
        assert found["slices"]["slot"][slot]["logged_ctr"] == expected["slices"]["slot"][slot]["logged_ctr"]
    assert found["policies"]["mine"]["estimates"]["rejection"]["ctr"] == pytest.approx(expected["logged_ctr"])
    assert open_snapshot(late.path).last.carousel.positions == LocalTables(late.path).segments()[-1].profile.positions


def test_the_default_policy_fits_its_scale_to_rewards_that_were_all_late(tmp_path):
    sent = [event | {"user_id": None} for event in visits(1_000)]
    impressions, clicks = split_rewards(sent)
    streams = Streams(tmp_path, {"hlinucb-pooled": {}})
    streams.learn(impressions)
    run = streams.learn(rewards=[click | {"reward": 5_000} for click in clicks])
    assert "clipped_reward" not in codes(run)
    assert served(run, None)[0]["item-3"] == pytest.approx(2_500, rel=0.4)


def ab_traffic(slow_rate, slow_seconds, count=12_000):
    """Over six hours. The control converts at 10%, after a mean of 200 s."""
    rng = np.random.default_rng(1)
    impressions, conversions = [], []
    for number, second in enumerate(np.linspace(0, 6 * HOUR, count).tolist()):
        arm, rate, mean = [("control", 0.1, 200), ("slow", slow_rate, slow_seconds)][number % 2]
        test = {"ab_test": "main: control=0.5; slow=0.5", "arm": arm, "ab_unit": f"unit {number}"}
        impressions.append(impression(number, second, **test))
        if rng.random() < rate:
            conversions.append(reward(number, second + rng.exponential(mean)))
    return impressions, conversions


def looks(streams, traffic, minutes):
    for first, last in zip([0, *minutes], minutes, strict=False):
        parts = ([one for one in own if first <= (one["timestamp"] - START) / 60 < last] for own in traffic)
        yield banditlib.report(streams.learn(*parts))


@pytest.mark.long
def test_an_arm_that_converts_better_but_more_slowly_is_never_called_worse(tmp_path):
    reports = list(looks(Streams(tmp_path), ab_traffic(0.14, 1_200), [15, 30, 60, 120, 240, 600]))
    arms = [report["ab_tests"][0]["arms"]["slow"] for report in reports]

    assert {arm["claim"] for arm in arms} == {None, "better"}
    assert arms[1]["waiting"] == 500
    assert "The newest decisions (1,000) are left out" in reports[1]["answer"]
    assert arms[-1]["lift_low"] < 0.4 < arms[-1]["lift_high"]
    assert arms[-1]["late_share"] > reports[-1]["ab_tests"][0]["arms"]["control"]["late_share"]


def test_no_arm_is_judged_if_one_loses_more_of_its_rewards(tmp_path):
    (report,) = looks(Streams(tmp_path, live={"attribution_hours": 0.1}), ab_traffic(0.14, 1_200), [900])
    (test,) = report["ab_tests"]
    assert test["arms"]["slow"]["lost_share"] == pytest.approx(np.exp(-0.3), abs=0.05)
    assert test["arms"]["slow"]["claim"] is None
    assert "raise live.attribution_hours" in finding(report, "uneven_loss")


def test_an_arm_without_rewards_is_named_and_not_judged_early(tmp_path):
    (report,) = looks(Streams(tmp_path), ab_traffic(0.14, 10**7), [360])
    assert report["ab_tests"][0]["arms"]["slow"]["claim"] is None
    assert "slow has had hardly any rewards" in finding(report, "silent_arm")


def test_decisions_ripen_while_traffic_pauses_and_a_late_reward_revives_no_old_test(tmp_path, monkeypatch):
    monkeypatch.setattr("banditlib.live.job.IDLE_SECONDS", 0.1)
    streams, stop = Streams(tmp_path, live={"wait_seconds": 0.1}, poll_seconds=0.05), threading.Event()
    for second, name in enumerate(("old", "new")):
        test = {"ab_test": f"{name}: control=0.5; other=0.5", "arm": "control", "ab_unit": name}
        streams.learn([impression(name, second, **test)], [reward("new", 1.5)] * second)
    run = streams.learn(rewards=[reward("old", 0.5)])
    assert [test["name"] for test in banditlib.report(run)["ab_tests"]] == ["old", "new"]

    def waiting():
        return banditlib.report(tmp_path / "run")["ab_tests"][-1]["arms"]["control"]["waiting"]

    assert waiting() == 1
    with ThreadPoolExecutor() as pool:
        job = pool.submit(banditlib.learn, streams.config, tmp_path / "run", stop=stop)
        deadline = time.monotonic() + 60
        while waiting() and not job.done() and time.monotonic() < deadline:
            time.sleep(0.2)
        stop.set()
    assert waiting() == 0
