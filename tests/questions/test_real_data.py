"""The known figures of two public logs."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.questions.reference import finding, report_of

DATA = Path(__file__).parents[3] / "shared" / "data"
HILLSTROM = DATA / "hillstrom" / "hillstrom.csv"
OPEN_BANDIT = DATA / "open-bandit" / "bts" / "men"
# Matches, and the replay estimates of visit and of spend.
EXPECTED = {
    "Mens E-Mail": (21_307, 0.182757, 1.422617),
    "Womens E-Mail": (21_387, 0.151400, 1.077202),
    "No E-Mail": (21_306, 0.106167, 0.652789),
    "rule": (21_386, 0.184233, 1.428628),
}


def rule(customers):
    return np.where((customers["womens"] == 1) & (customers["mens"] == 0), "Womens E-Mail", "Mens E-Mail")


@pytest.mark.skipif(not HILLSTROM.exists(), reason="Hillstrom's data is not there")
@pytest.mark.parametrize("way", ["choice", "model"])
def test_hillstrom(way, engine):
    table = {"timestamp": "", "item_id": "segment", "reward": "visit", "outcomes": ["spend"]}
    if way == "choice":
        log = pd.read_csv(HILLSTROM)
        log = log.assign(**{name: name for name in EXPECTED} | {"rule": rule(log)})
        ways = {name: name for name in EXPECTED}
    else:
        log = HILLSTROM
        ways = {name: lambda rows, name=name: rows["segment"] == name for name in EXPECTED}
        ways["rule"] = lambda rows: rows["segment"] == rule(rows)
    policies = {name: {"type": "fixed", way: given} for name, given in ways.items()}

    report = report_of(log, engine=engine, policies=policies, table=table, slices=["newbie"])

    assert report["logged_ctr"] == 0.14678125
    for name, expected in EXPECTED.items():
        visit, spend = report["policies"][name], report["outcomes"]["spend"]["policies"][name]
        assert (visit["matched"], round(visit["ctr"], 6), round(spend["ctr"], 6)) == expected
    assert report["policies"]["rule"]["estimates"]["ips"]["ctr"] == 0.1846875
    by_newbie = {value: round(part["policies"]["rule"]["ctr"], 6) for value, part in report["slices"]["newbie"].items()}
    assert by_newbie == {"0": 0.214970, "1": 0.153753}


@pytest.mark.skipif(not OPEN_BANDIT.exists(), reason="the Open Bandit sample is not there")
@pytest.mark.parametrize(
    "config", [{"table": {"position": "position"}}, {"slices": ["position"]}], ids=["carousel", "slices"]
)
def test_open_bandit_by_position(config, engine):
    report = report_of(OPEN_BANDIT, engine=engine, policies={"random": {}}, **config)
    parts = report["slices"]["position"] | {"all": report}
    found = {name: round(part["policies"]["random"]["estimates"]["ips"]["ctr"], 6) for name, part in parts.items()}
    assert found == {"1": 0.004364, "2": 0.001793, "3": 0.002844, "all": 0.003009}
    assert (finding(report, "unused_position") is None) == ("table" in config)
    assert report["propensities"] == {"source": "known", "checked": 10_000, "are_wrong": False}


@pytest.mark.skipif(not HILLSTROM.exists(), reason="Hillstrom's data is not there")
def test_hillstrom_passes_the_check_and_its_best_single_item_is_the_mens_mail():
    features = ["recency", "history", "mens", "womens", "zip_code", "newbie", "channel"]
    table = {"timestamp": "", "item_id": "segment", "reward": "visit", "user_features": features, "uniform": True}
    report = report_of(HILLSTROM, policies={"random": {}}, table=table)
    assert report["propensities"] == {"source": "known", "checked": 64_000, "are_wrong": False}
    assert report["single_item"]["item"] == "Mens E-Mail"
    assert report["single_item"]["ctr"] == pytest.approx(EXPECTED["Mens E-Mail"][1], abs=0.002)
