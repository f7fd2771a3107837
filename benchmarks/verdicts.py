"""Whether verdicts can be trusted: with users who come back, and with propensities that are checked or estimated.

python benchmarks/verdicts.py [users|check|estimates]... [--logs N] [--data FOLDER]
"""

import argparse
import multiprocessing
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from real_sets import real_sets
from sklearn.linear_model import LogisticRegression

import banditlib
from banditlib.evaluation.estimates import curves
from banditlib.reporting.users import Users

sys.path.append(str(Path(__file__).parents[1]))
from tests.evaluation.coverage import KINDS, World
from tests.formats.claims import adaptive_log, fails_the_check
from tests.questions.people import CONFIG, LOGGED, POLICIES, RATES, SEEN, people_log

CROWDS = {"light tail": {"sigma": 0.5}, "heavy tail": {}, "heavy tail, carousel": {"carousel": True, "events": 40_000}}
SWEEP = POLICIES | {"either": {"type": "fixed", "choice": ["always_a", "always_b"]}}


def replayed(log, config, **options):
    with tempfile.TemporaryDirectory() as folder:
        run = banditlib.replay(log, folder, config=config, engine="embedded")
        return banditlib.report(run, **options), run.metrics, Users(run).timeline()


def judge_crowd(crowd, seed):
    """(what, whether it holds)"""
    log = people_log(seed, **CROWDS[crowd])
    if "position" in log:
        report, *_ = replayed(log, CONFIG | {"table": {"uniform": True, "position": "position"}})
        second = report["slices"]["position"]["2"]["policies"]["a"]
        return [
            ("a winner is named", report["verdict"]["winner"] is not None),
            ("lead", covers(report["differences"][0], 0)),
            ("position: CTR", second["ctr_low"] <= RATES["c"] * SEEN[1] <= second["ctr_high"]),
            ("position: how much is seen", covers(report["positions"]["2"], SEEN[1])),
        ]

    report, metrics, timeline = replayed(log, CONFIG | {"policies": SWEEP, "slices": ["device"], "doubly_robust": True})
    ratio, own, desktop = RATES["a"] / LOGGED, report["policies"]["a"], report["slices"]["device"]["desktop"]
    (lead,) = [pair for pair in report["differences"] if {pair["policy"], pair["other"]} == {"a", "b"}]
    sweep = report["sweep"]["groups"]["either"]
    rows = [("a winner is named", lead["low"] > 0), ("lead", covers(lead, 0))]
    for name, found in {"replay": own, **own["estimates"]}.items():
        rows += [(f"{name}: ratio", covers(found, ratio))]
        rows += [(f"{name}: CTR", found["ctr_low"] <= RATES["a"] <= found["ctr_high"])]
    rows.append(("slice: ratio", covers(desktop["policies"]["a"], ratio)))
    rows.append(("sweep: ratio on the rest", covers(sweep["points"][sweep["chosen"]]["rest"], ratio)))
    for name, cumulative in (("curve so far", True), ("curve by stretch", False)):
        points = curves(metrics, 20, cumulative, timeline).query("policy == 'a'")
        rows += [(name, covers(point, ratio)) for point in points.to_dict("records")]
    return rows


def covers(found, truth):
    return found["low"] is not None and found["low"] <= truth <= found["high"]


def widths_with_new_visitors(seed):
    """With an id for each visit, and with one visitor who came twice, over those of a log without ids."""
    log = people_log(seed, events=20_000, users=0)
    logs = (log.drop(columns="user_id"), log, log.replace({"user_id": {"u1": "u0"}}))
    leads = [replayed(one, CONFIG)[0]["differences"][0] for one in logs]
    without, *others = (lead["high"] - lead["low"] for lead in leads)
    return np.array(others) / without


def users(logs, pool):
    results = {}
    for crowd in CROWDS:
        rows = [row for own in pool.map(partial(judge_crowd, crowd), range(logs)) for row in own]
        results[crowd] = 100 * pd.DataFrame(rows).groupby(0, sort=False)[1].mean()
    print(f"Percent of {logs} synthetic logs in which it holds, or the interval covers the truth")
    print(pd.DataFrame(results).to_string(float_format="{:.1f}".format, na_rep=""), flush=True)
    widths = pd.DataFrame(pool.map(widths_with_new_visitors, range(logs // 10)), columns=["all new", "one came twice"])
    print("Widths over those with the event as the unit", widths.agg(["mean", "std", "max"]).round(3), sep="\n")


def check(logs):
    makers = {kind: partial(World(kind).log, count=30_000) for kind in KINDS}
    makers["adaptive"] = adaptive_log
    for kind, make in makers.items():
        print(f"False alarms on {logs} {kind} logs: {sum(fails_the_check(make(seed)) for seed in range(logs))}")
    for excess in (0.1, 0.2, 0.5):
        found = sum(fails_the_check(adaptive_log(seed, excess=excess)) for seed in range(logs // 10))
        print(f"The favourite is shown {excess:.0%} more often than is claimed: found in {found} of {logs // 10}")


def judge_estimates(data, name, seed):
    """A weak classifier logs a labelled set, and explores on 30% of the visits. A better one is then judged."""
    log = real_sets(data)[name](seed)
    rows, rng = log.rows, np.random.default_rng(seed)
    features = pd.get_dummies(rows[log.features]).astype(float)
    features = (features - features.mean()) / (features.std() + 1e-9)
    right = np.flatnonzero(rows["reward"] > 0)
    old, new = (LogisticRegression().fit(features.iloc[own], rows["item_id"].iloc[own]) for own in (right[:40], right))
    rows = rows.assign(new=new.predict(features))
    # Thinning a uniform log makes one of that logger.
    chances = 0.3 / rows["item_id"].nunique() + 0.7 * (old.predict(features) == rows["item_id"])
    skewed = rows.assign(propensity=chances)[rng.random(len(rows)) < chances / chances.max()]
    config = {"policies": {"new": {"type": "fixed", "choice": "new"}, "random": {}}}
    ways = {"logged": {}, "assumed uniform": {"propensity": ""}}
    ways["estimated"] = {"propensity": "", "estimate_propensities": True}
    truths = {"new": rows["reward"][rows["new"] == rows["item_id"]].mean(), "random": rows["reward"].mean()}
    errors = {}
    for way, table in ways.items():
        report, *_ = replayed(skewed, config | {"table": {"user_features": log.features} | table})
        errors |= {(label, way): report["policies"][label]["ctr"] - truth for label, truth in truths.items()}
    return errors


def estimates(data, pool):
    print("The error of a policy's estimate with each kind of propensity: the mean over five seeds, and the worst")
    for name in ("penbased", "segment", "spambase"):
        found = pd.DataFrame(pool.map(partial(judge_estimates, data, name), range(5)))
        cells = [f"{way}: {own.mean():+.3f} ({max(own, key=abs):+.3f})" for way, own in sorted(found.items())]
        print(name, *cells, sep="\n  ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["users", "check", "estimates"])
    parser.add_argument("--logs", type=int, default=500)
    parser.add_argument("--data", type=Path, help="the folder of the real sets, as for real_data.py")
    options = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool() as pool:
        if "users" in options.parts:
            users(options.logs, pool)
        if "check" in options.parts:
            check(options.logs)
        if "estimates" in options.parts and options.data:
            estimates(options.data, pool)


if __name__ == "__main__":
    main()
