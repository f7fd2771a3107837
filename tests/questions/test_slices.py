"""Every estimate by slice, the cap on their number, and the slices in which the winner loses."""

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest
from deltalake import DeltaTable

import banditlib
from banditlib.reporting.text import render
from banditlib.store.local import LocalTables
from tests.logs import stored
from tests.questions.reference import assert_part_is_right, finding, report_of
from tests.questions.shop import POLICIES, Shop
from tests.worlds import DATA

CHOICE = {"by-choice": POLICIES["by-choice"]}


def test_each_slice_has_the_figures_of_its_own_rows(shop_log, engine):
    report = report_of(shop_log, engine=engine, policies=POLICIES, slices=["device", "age"], window=5_000, shards=3)
    assert list(report["slices"]["device"]) == ["phone", "desktop", "tablet"]
    for column in ("device", "age"):
        for value, rows in shop_log.groupby(column):
            assert_part_is_right(report["slices"][column][str(value)], rows)


def test_a_slice_of_everything_is_the_whole_log_for_every_estimator(shop_log):
    policies = {"epsilon-greedy": {}, "linucb-disjoint": {}} | CHOICE
    report = report_of(shop_log.assign(site="shop"), policies=policies, slices="site", pretrain_days=0.02)
    part = report["slices"]["site"]["shop"]
    assert part["events"] == report["evaluated"] < report["events"]
    for label, result in part["policies"].items():
        assert result["estimates"].keys() == {"ips", "snips", "dr", "rejection"}
        for name, found in result["estimates"].items():
            assert found == pytest.approx(report["policies"][label]["estimates"][name])
    assert pd.DataFrame(part["differences"]).round(12).equals(pd.DataFrame(report["differences"]).round(12))


def test_the_rest_is_one_slice_and_each_named_slice_is_whole(shop_log, tmp_path):
    """There are more towns than are tracked, and one that is common in the end only comes once there is no room."""
    town = pd.Series(np.random.default_rng(0).zipf(1.2, len(shop_log))).map("town {}".format)
    log = shop_log.assign(town=town.mask((town.index >= 8_000) & (town.index % 2 == 0), "newtown"))
    parts = [log[:100], log[100:8_000], log[8_000:]]
    for count in (1, 3):
        report = report_of(parts[:count], tmp_path, policies=CHOICE, slices="town", max_slice_values=4)
    named = ["town 1", "town 2", "town 3", "town 4"]
    assert list(report["slices"]["town"]) == [*named, "(other)"]
    for value, rows in log.groupby(log["town"].where(log["town"].isin(named), "(other)")):
        assert_part_is_right(report["slices"]["town"][value], rows)
    assert "newtown" not in set(stored(tmp_path, "breakdowns")["slice_value"].to_pylist())


def test_spellings_of_one_value_are_one_slice(shop_log, tmp_path):
    spellings = np.array(["1", "1.0", " 1", "", "NULL", "2"])
    shop_log.assign(tier=np.resize(spellings, len(shop_log))).to_csv(tmp_path / "log.csv", index=False)
    tiers = report_of(tmp_path / "log.csv", policies=CHOICE, slices="Tier")["slices"]["Tier"]
    assert {value: part["events"] for value, part in tiers.items()} == {"1": 6_000, "(missing)": 4_000, "2": 2_000}


def test_slices_are_in_the_terminal_the_page_and_pandas(shop_log, tmp_path):
    log = shop_log.replace("tablet", "<b>\x1b[31m")
    run = banditlib.replay(log, config={"policies": POLICIES, "slices": ["device"]}, engine="embedded")
    report = banditlib.report(run, html=tmp_path / "page.html")
    page, text = (tmp_path / "page.html").read_text(), render(report)
    assert "By device" in page and "&lt;b&gt;" in page and "<b>" not in page
    assert "By device" in text and "\x1b" not in text
    row = run.slices.query("value == 'phone' and policy == 'by-choice' and estimator == 'ips'").squeeze()
    assert row["ctr"] == report["slices"]["device"]["phone"]["policies"]["by-choice"]["estimates"]["ips"]["ctr"]


def test_the_slice_where_the_winner_loses_is_named():
    report = report_of(Shop().log(60_000), policies=CHOICE | {"random": {}}, slices=["device", "country"])
    assert report["verdict"]["winner"] == "by-choice"
    assert {(loss["column"], loss["value"]) for loss in report["losses"]} == {("device", "tablet")}
    assert all(loss["high"] < 0 for loss in report["losses"])
    assert report["answer"].startswith("Winner: by-choice")
    assert "where device is tablet" in report["answer"]
    assert "where device is tablet" in finding(report, "loses_in_slices")


def test_a_winner_without_one_click_in_a_slice_loses_there(shop_log):
    on_tablet = (shop_log["device"] == "tablet") & (shop_log["new_item"] == shop_log["item_id"])
    report = report_of(shop_log.assign(reward=shop_log["reward"].mask(on_tablet, 0)), policies=CHOICE, slices="device")
    assert [(loss["value"], loss["other"], loss["ctr"]) for loss in report["losses"]] == [("tablet", None, 0.0)]


def test_luck_among_many_slices_is_not_named():
    """No item is better than another. Taken one by one, some of the 200 slices would look like losses."""
    rng = np.random.default_rng(0)
    log = Shop(exploration=1.0).log(100_000)
    log = log.assign(reward=rng.random(len(log)) < 0.3, town=rng.integers(200, size=len(log)))
    report = report_of(log, policies=CHOICE, slices="town", max_slice_values=200)
    assert any(part["policies"]["by-choice"]["high"] < 1 for part in report["slices"]["town"].values())
    assert (report["losses"], report["best"]["slices_checked"]) == ([], 200)


def test_a_large_sweep_has_slices_without_sums_of_pairs(shop_log):
    policies = {"epsilon-greedy": {"epsilon": [step / 25 for step in range(21)]}} | CHOICE
    phone = report_of(shop_log, policies=policies, slices="device")["slices"]["device"]["phone"]
    assert len(phone["differences"]) == 21
    assert all(pair["low"] < pair["ctr_difference"] < pair["high"] for pair in phone["differences"])


def test_an_unfinished_commit_is_dropped_and_a_lost_table_is_refused(shop_log, tmp_path):
    parts = [shop_log[:6_000], shop_log[6_000:]]
    whole = report_of(parts, tmp_path / "whole", policies=CHOICE, slices="device")
    report_of(parts[0], tmp_path / "run", policies=CHOICE, slices="device")
    unfinished = stored(tmp_path / "whole", "breakdowns").filter(pc.field("segment") == 1)
    LocalTables(str(tmp_path / "run")).append("breakdowns", unfinished)
    assert report_of(parts, tmp_path / "run", policies=CHOICE, slices="device") == whole

    DeltaTable(tmp_path / "run" / "breakdowns").restore(0)
    with pytest.raises(banditlib.BanditError, match="breakdowns does not agree with progress"):
        report_of(parts, tmp_path / "run", policies=CHOICE, slices="device")


def test_a_run_cannot_gain_slices_halfway(shop_log, tmp_path):
    banditlib.ingest(shop_log, tmp_path / "log", config={"table": {"keep": "device"}}, engine="embedded")
    report_of(tmp_path / "log", tmp_path / "run", policies={"random": {}})
    with pytest.raises(banditlib.BanditError, match=r'started with slices = \[\], not \["device"\]'):
        report_of(tmp_path / "log", tmp_path / "run", policies={"random": {}}, slices="device")


@pytest.mark.parametrize("name", ["reward", "item_id", "propensity"])
def test_what_follows_from_the_choice_is_no_slice(shop_log, name):
    with pytest.raises(banditlib.BanditError, match="is not known before the item is chosen"):
        report_of(shop_log, slices=name)


def test_yahoos_format_has_no_columns():
    with pytest.raises(banditlib.BanditError, match="need a table with named columns"):
        report_of(DATA / "r6a-clean.20090501", slices="device")
