"""What the report says of logs that are good, and of logs that cannot judge a policy."""

import shutil

import numpy as np
import pandas as pd
import pytest

import banditlib
from banditlib.core.notices import Code, Notice
from banditlib.reporting import plots
from banditlib.reporting.text import render
from tests.reporting.edits import change, read, with_column, write

ITEMS = np.array(list("abcd"))
POLICIES = {"random": {}, "epsilon-greedy": {"epsilon": [0.0, 0.2]}}
CONFIG = {"policies": POLICIES, "metric_period": 100, "max_reject_share": 1, "learn_from": "all"}


def log(count=4_000, chances=(0.25,) * 4, ctrs=(0.1, 0.1, 0.1, 0.5), **columns):
    rng = np.random.default_rng(0)
    shown = rng.choice(len(ITEMS), count, p=chances)
    events = {
        "timestamp": 1_709_251_200 + np.arange(count),
        "user_id": rng.integers(7, size=count),
        "item_id": ITEMS[shown],
        "reward": (rng.random(count) < np.array(ctrs)[shown]).astype(int),
        "propensity": np.array(chances)[shown],
        "candidates": "a|b|c|d",
    }
    return pd.DataFrame(events).assign(**columns)


def replayed(events, folder, **config):
    return banditlib.replay(events, folder / "run", config=CONFIG | config, engine="embedded")


def by_code(summary):
    assert [finding["message"] for finding in summary["findings"]] == summary["warnings"]
    return {finding["code"]: finding["message"] for finding in summary["findings"]}


def unclicked_exploration():
    events = log(chances=(0.004, 0.004, 0.004, 0.988))
    return events.assign(reward=events["reward"].where(events["item_id"] == "d", 0))


def one_candidate():
    events = log().drop(columns="propensity")
    return events.assign(candidates=events["item_id"])


UNFIT = {
    "no exploration": ("no_exploration", lambda: log(propensity=1)),
    "only favourites": ("no_exploration", lambda: log(propensity=0.999)),
    "one candidate": (
        "no_exploration",
        one_candidate,
    ),
    "nearly no exploration": ("little_exploration", unclicked_exploration),
    "wrong propensities": ("biased_weights", lambda: log(propensity=0.4)),
    "few clicks": ("few_clicks", lambda: log(300)),
}


@pytest.mark.parametrize("case", UNFIT)
def test_a_log_that_cannot_judge_names_no_winner(case, tmp_path):
    code, make = UNFIT[case]
    summary = banditlib.report(replayed(make(), tmp_path))
    assert code in by_code(summary)
    assert summary["verdict"] == {"supported": False, "winner": None}
    assert [group["chosen"] for group in summary["sweep"]["groups"].values()] == [None, None]

    text = render(summary)
    above, table = text.split("Replay, not ranked")
    assert "cannot judge other policies" in above
    assert table.index("random") < table.index("epsilon-greedy")
    assert not any(word in text for word in ("Winner", "Lead of", "Chosen"))


def test_the_page_the_notebook_and_the_plots_name_no_winner_either(tmp_path):
    run = replayed(log(propensity=1), tmp_path)
    summary = banditlib.report(run, html=tmp_path / "page.html")
    for page in ((tmp_path / "page.html").read_text(), run._repr_html_()):
        assert page.index("it has no exploration") < page.index("<table")
        assert not any(word in page for word in ("Winner", "Lead of", "Chosen", "Ranking", "are framed"))
    assert not any(axes.patches for axes in plots.sweep(summary).axes)


@pytest.mark.parametrize("chances", [(0.25,) * 4, (0.1, 0.1, 0.1, 0.7)])
def test_a_good_log_gets_its_verdict(chances, tmp_path):
    summary = banditlib.report(replayed(log(chances=chances), tmp_path))
    assert summary["verdict"] == {"supported": True, "winner": "epsilon-greedy"}
    assert summary["sweep"]["groups"]["epsilon-greedy"]["chosen"] == "epsilon-greedy[epsilon=0.0]"
    assert all(part in render(summary) for part in ("Winner: epsilon-greedy", "Lead of epsilon-greedy["))
    assert "Severe" not in render(summary)


def test_a_policy_with_few_clicks_because_it_is_bad_does_not_block_the_verdict(tmp_path):
    summary = banditlib.report(replayed(log(ctrs=(0, 0, 0, 0.09)), tmp_path))
    assert summary["policies"]["random"]["clicks"] < 30
    assert summary["verdict"] == {"supported": True, "winner": "epsilon-greedy"}


def test_equal_policies_have_no_winner(tmp_path):
    summary = banditlib.report(replayed(log(ctrs=(0.3,) * 4), tmp_path))
    assert summary["verdict"] == {"supported": True, "winner": None}
    assert "too_close" in by_code(summary)
    assert not any(word in render(summary) for word in ("Winner", "Lead of"))


def with_rejects(rejected):
    events = log(400).astype({"reward": str})
    events.loc[: rejected - 1, "reward"] = "<b>"
    events.loc[0, ["reward", "item_id"]] = "0", None
    return events


@pytest.mark.parametrize(("rejected", "codes"), [(4, set()), (20, {"some_rejects"}), (300, {"many_rejects"})])
def test_a_high_share_of_rejects_is_a_finding(rejected, codes, tmp_path):
    run = replayed(with_rejects(rejected), tmp_path)
    found = by_code(banditlib.report(run))
    assert {code for code in found if "rejects" in code} == codes
    for code in codes:
        assert f"{rejected / 400:.1%} of the input was rejected ({rejected} of 400 rows)" in found[code]
        assert f"{run.rejects['reason'].mode()[0]} ({rejected - 1})" in found[code]


def test_duplicates_are_no_part_of_that_share_and_a_lost_log_only_costs_the_reason(tmp_path):
    replayed(with_rejects(300), tmp_path)
    run = tmp_path / "run"
    progress = read(run, "progress")
    write(run, "progress", with_column(progress, "notices", [[Notice(Code.DUPLICATES, "", 299)]]))
    found = by_code(banditlib.report(run))
    assert "seen 299 times" in found["duplicates"]
    assert not any("rejects" in code for code in found)

    write(run, "progress", progress)
    change(run, "rejects", "reason", lambda reason: "a duplicate of an earlier message")  # As `learn` has stored them.
    assert not any("rejects" in code for code in by_code(banditlib.report(run)))

    shutil.rmtree(run / "rejects")
    assert by_code(banditlib.report(run))["many_rejects"].endswith("is not in the figures.")


def test_features_that_a_policy_ignores_are_named(tmp_path):
    run = replayed(log(400, age=np.arange(400) % 50), tmp_path, table={"user_features": ["age"]})
    message = by_code(banditlib.report(run))["ignored_features"]
    assert message.startswith("The log's user features (age) are ignored by epsilon-greedy.")


def test_no_features_are_none_ignored(tmp_path):
    assert "ignored_features" not in by_code(banditlib.report(replayed(log(400), tmp_path)))


def test_features_that_pick_the_cluster_are_not_ignored(tmp_path):
    (day,) = banditlib.generate(tmp_path / "log", 500, days=1)
    run = replayed(day, tmp_path, policies={"hlinucb": {}, "linucb-disjoint": {}}, clusters=4)
    summary = banditlib.report(run)
    (ignored,) = [warning for warning in summary["warnings"] if "ignored by" in warning]
    assert ignored.startswith("The log's item features are ignored by linucb-disjoint.")
