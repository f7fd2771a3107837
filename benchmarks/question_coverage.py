"""How often the intervals of fixed policies, slices and carousels cover the truth, through `replay` and `report`.

python benchmarks/question_coverage.py [--logs N] [--first-seed S]
"""

import argparse
import multiprocessing
import sys
import tempfile
from pathlib import Path

import pandas as pd

import banditlib

sys.path.append(str(Path(__file__).parents[1]))
from tests.questions.shop import POLICIES, Shop

PAGES = 20_000
SHOPS = {"one slot": Shop(), "carousel": Shop(seen=(1.0, 0.6, 0.35))}


def judge_one_log(task):
    name, seed = task
    shop = SHOPS[name]
    config = {"policies": POLICIES, "slices": ["device", "country"], "reward_model": "context", "seed": seed}
    config["table"] = {"user_features": ["age", "device"], "position": "position" if len(shop.seen) > 1 else ""}
    with tempfile.TemporaryDirectory() as folder:
        report = banditlib.report(banditlib.replay(shop.log(PAGES, seed), folder, config=config, engine="embedded"))

    rows = [("whole log", *row) for row in covered(report, shop.truth())]
    for column, slices in report["slices"].items():
        kind = "positions" if column == "position" else "slices"
        for value, part in slices.items():
            rows += [(f"{kind}: {value}", *row) for row in covered(part, shop.truth(column, value))]
    for seen, (position, found) in list(zip(shop.seen, report["positions"].items(), strict=False))[1:]:
        rows.append((f"how much is seen: {position}", "", "", found["low"] <= seen <= found["high"]))

    for is_true in (True, False):
        named = any(is_true_loss(shop, loss) == is_true for loss in report["losses"])
        rows.append((f"a {'true' if is_true else 'false'} loss is named: ", "", "", named))
    return [(name, *row) for row in rows]


def is_true_loss(shop, loss):
    truth = shop.truth(loss["column"], loss["value"])
    return truth[loss["policy"]] < truth[loss["other"] or "log"]


def covered(part, truth):
    """(policy, what, whether its interval holds the truth)"""
    for label, result in part["policies"].items():
        for estimator, found in {"replay": result, **result["estimates"]}.items():
            if found["low"] is not None:
                yield label, f"{estimator} CTR", found["ctr_low"] <= truth[label] <= found["ctr_high"]
                yield label, f"{estimator} ratio", found["low"] <= truth[label] / truth["log"] <= found["high"]
            else:
                yield label, f"{estimator} CTR", False
    for pair in part["differences"]:
        labels = pair["policy"], pair["other"]
        if set(labels) != {"by-choice", "by-scores"}:  # Those are one policy.
            gap = truth[labels[0]] - truth[labels[1]]
            yield (
                " and ".join(sorted(labels)),
                "difference",
                pair["low"] is not None and pair["low"] <= gap <= pair["high"],
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=500, help="of each shop")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    tasks = [(name, options.first_seed + number) for name in SHOPS for number in range(options.logs)]
    with multiprocessing.get_context("spawn").Pool() as pool:
        rows = [row for found in pool.imap(judge_one_log, tasks, 10) for row in found]

    places = ["shop", "part", "policy", "interval"]
    coverage = (100 * pd.DataFrame(rows, columns=[*places, "covers"]).groupby(places)["covers"].mean()).reset_index()
    coverage["kind"] = coverage["part"].str.partition(":")[0]
    print(f"{options.logs} synthetic logs of {PAGES:,} pages for each shop; coverage in percent")
    by_kind = coverage.groupby(["shop", "kind"])["covers"].agg(intervals="size", least="min", mean="mean", most="max")
    print(by_kind.to_string(float_format="{:.1f}".format))
    outside = coverage[~coverage["covers"].between(92, 98) & ~coverage["kind"].str.contains("loss")]
    print(
        "\nOutside 92 to 98:", outside.drop(columns="kind").to_string(index=False) if len(outside) else "none", sep="\n"
    )


if __name__ == "__main__":
    main()
