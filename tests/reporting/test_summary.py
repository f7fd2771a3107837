import json
import re

import pyarrow as pa
import pytest

import banditlib
from banditlib import BanditError
from banditlib.cli import main
from banditlib.core.notices import Code, Notice
from banditlib.reporting.text import render
from banditlib.research.trials import RESULTS
from tests.reporting.edits import change, read, with_column, write

POLICY = "hlinucb[alpha_item=0.05,alpha_user=0.1,seed=1]"


@pytest.fixture(scope="module")
def summary(swept):
    return banditlib.report(swept)


def test_headline_figures_are_those_of_the_tables(swept, summary):
    rows = read(swept, "metrics").to_pandas().query("policy == @POLICY")
    result = summary["policies"][POLICY]
    assert (summary["events"], summary["evaluated"], summary["rejected"]) == (200_000, 200_000, 0)
    assert summary["logged_ctr"] == sum(read(swept, "progress")["logged_reward"].to_pylist()) / 200_000
    assert (result["matched"], result["clicks"]) == (rows["matched"].sum(), rows["clicks"].sum())
    assert type(result["clicks"]) is int
    assert result["ctr"] == pytest.approx(rows["match_weight_reward"].sum() / rows["match_weight"].sum())
    assert result["low"] < result["ctr_ratio"] == result["ctr"] / summary["logged_ctr"] < result["high"]
    assert summary["policies"]["random"]["low"] < 1 < summary["policies"]["random"]["high"]


def test_buckets_differences_seeds_sweep_and_users(swept, summary):
    result = summary["policies"][POLICY]
    learning, deployment = result["buckets"].values()
    assert learning["matched"] + deployment["matched"] == result["matched"]
    assert deployment["events"] == pytest.approx(40_000, rel=0.02)
    assert len(summary["differences"]) == 9 * 8 / 2
    assert all(pair["low"] <= pair["ctr_difference"] >= 0 for pair in summary["differences"])
    assert [entry["seeds"] for entry in summary["seeds"].values()] == [2] * 4
    assert summary["sweep"]["early_events"] == 60_000
    assert banditlib.report(swept, choose_share=0.75)["sweep"]["early_events"] == pytest.approx(150_000, abs=1_000)
    busiest = banditlib.open_run(swept).user_state.query("policy == @POLICY").nlargest(10, "events")
    assert list(summary["users"]) == list(busiest["user_id"])
    assert [user["policies"][POLICY]["ctr"] for user in summary["users"].values()] == list(busiest["ctr"])


def test_command_prints_json_or_tables(swept, summary, capsys):
    assert main(["report", str(swept), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == summary
    assert main(["report", str(swept)]) == 0
    text = capsys.readouterr().out
    assert text.startswith(summary["answer"] + "\n\n200,000 synthetic events, 0 rejected")
    assert all(part in text for part in (POLICY, "deployment", "SNIPS", "Mean over seeds", "Chosen on the first"))
    assert main(["report", str(swept), "--choose-share", "1"]) == 1
    assert "between 0 and 1" in capsys.readouterr().err


def test_the_order_of_stored_rows_changes_no_bit(copy, summary):
    for name in ("metrics", "progress", "user_state"):
        rows = read(copy, name)
        write(copy, name, rows.take(list(reversed(range(len(rows))))))
    assert json.dumps(banditlib.report(copy)) == json.dumps(summary)


def test_doubly_robust_is_reported_only_if_it_was_computed(copy, summary):
    assert "dr" in summary["policies"][POLICY]["estimates"]
    change(copy, "metrics", "robust2", lambda value: 0.0)
    change(copy, "progress", "settings", lambda text: json.dumps(json.loads(text) | {"doubly_robust": None}))
    assert list(banditlib.report(copy)["policies"][POLICY]["estimates"]) == ["ips", "snips", "rejection"]


def test_one_warning_for_each_notice_names_its_subjects(copy):
    notices = [
        [Notice(Code.IGNORED_INDEX, "article 7", 2), Notice("of_a_later_release", "x")],
        [Notice(Code.IGNORED_INDEX, "article 7", 1), Notice(Code.IGNORED_INDEX, "article \x1b[2J", 1)],
    ]
    write(copy, "progress", with_column(read(copy, "progress"), "notices", notices))
    summary = banditlib.report(copy)
    found = {finding["code"]: finding["message"] for finding in summary["findings"]}
    assert found["ignored_index"].endswith("was ignored: article \x1b[2J and article 7 (seen 4 times).")
    assert found["other_notice"].endswith(": of_a_later_release x.")
    assert "\x1b" not in render(summary)


@pytest.mark.parametrize(
    "zeroed", ["reward|clicks|robust", "match|clicks|weight|kept|robust"], ids=["no click", "no match"]
)
def test_a_run_with_nothing_to_estimate_from_still_reports(copy, tmp_path, zeroed):
    rows = read(copy, "metrics")
    for column in filter(re.compile(zeroed).search, rows.schema.names):
        rows = with_column(rows, column, 0)
    write(copy, "metrics", rows)
    summary = banditlib.report(copy, html=tmp_path / "page.html")
    assert (summary["policies"][POLICY]["ctr_ratio"], summary["policies"][POLICY]["low"]) == (None, None)
    assert "cannot rank" in render(json.loads(json.dumps(summary, allow_nan=False)))


def test_a_run_that_is_still_pretraining_says_so(copy, tmp_path):
    write(copy, "metrics", read(copy, "metrics").slice(0, 0))
    summary = banditlib.report(copy, html=tmp_path / "page.html")
    assert (summary["evaluated"], summary["logged_ctr"], summary["policies"][POLICY]["matched"]) == (0, None, 0)
    assert "pretrain_days" in render(summary)


def test_an_unwritable_page_is_an_error(swept, tmp_path):
    with pytest.raises(BanditError, match="cannot write the report"):
        banditlib.report(swept, html=tmp_path)


def test_an_experiment_is_reported_with_its_figures(tmp_path):
    trial = {"study": "main", "policy": "linucb", "settings": "{}", "metric": "regret", "events": 9, "title": "a < b"}
    rows = [trial | {"seed": seed, "row": seed, "value": 10.0 * seed} for seed in (1, 2, 3)]
    write(tmp_path, "results", pa.Table.from_pylist(rows, RESULTS))
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures" / "main.png").write_bytes(b"PNG")
    summary = banditlib.report(tmp_path, html=tmp_path / "page.html")
    assert summary["policies"]["linucb"]["regret"] == 20
    assert "linucb  20.000" in render(summary)
    assert all(part in (tmp_path / "page.html").read_text() for part in ("a &lt; b", "data:image/png;base64,UE5H"))


def test_one_lucky_seed_does_not_put_its_policy_ahead(tmp_path):
    """Two policies that are the same, so that only luck tells them apart."""
    banditlib.generate(tmp_path, 60_000)
    config = {"seed": list(range(4)), "clusters": 2, "policies": {name: {"type": "random"} for name in "abcdef"}}
    for number, policy in enumerate(config["policies"].values()):
        policy["seed"] = list(range(4 * number, 4 * number + 4))
    summary = banditlib.report(banditlib.replay(tmp_path, config=config, engine="embedded"))
    luckiest = max(summary["policies"], key=lambda label: summary["policies"][label]["ctr"])
    best_mean = max(summary["seeds"], key=lambda name: summary["seeds"][name]["ctr"])
    assert summary["best"]["name"] == best_mean != luckiest[0]
    assert "leads" not in summary["answer"]
