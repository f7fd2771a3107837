"""The sentences that a report opens with, and the way from its winner to a model."""

import shlex
import warnings

import pytest

import banditlib
from banditlib.cli import main
from banditlib.reporting.text import render
from tests.logs import stored
from tests.questions.reference import report_of
from tests.questions.shop import POLICIES, Shop
from tests.releases.archives import unpacked

CHOICE = {"new": POLICIES["by-choice"]}


def test_the_answer_says_which_policy_by_how_much_and_how_sure(shop_log, tmp_path):
    run = banditlib.replay(shop_log, config={"policies": CHOICE | {"random": {}}}, engine="embedded")
    report = banditlib.report(run, html=tmp_path / "page.html")
    new, (lead,) = report["policies"]["new"], report["differences"]
    assert report["answer"] == (
        f"Winner: new, with a CTR of {new['ctr']:.4f}, which is {new['ctr_ratio'] - 1:.0%} above the log's "
        f"(95% interval {new['low'] - 1:+.0%} to {new['high'] - 1:+.0%}); "
        f"it leads random by {lead['ctr_difference']:.4f} ({lead['low']:.4f} to {lead['high']:.4f}). "
        f"It cannot be told from learning one best item for everyone, "
        f"which earns {report['single_item']['ctr']:.4f} (mostly with sku-7)."
    )
    assert render(report).startswith(report["answer"])
    page = (tmp_path / "page.html").read_text()
    assert page.index("Winner: new") < page.index("12,000 events") < page.index("<table")
    assert report["training"] is None


@pytest.mark.parametrize(
    ("change", "config", "words"),
    [
        (lambda log: log[:200], {}, "cannot say which policy is best, because it has too few"),
        (lambda log: log.assign(propensity=1.0), {}, "because it has no exploration"),
        (lambda log: log, {"pretrain_days": 9}, "because no event has been evaluated yet"),
        (lambda log: log, {"policies": CHOICE | {"same": POLICIES["by-scores"]}}, "No policy clearly beats all others"),
        (lambda log: log.assign(reward=1 - log["reward"]), {}, "but that is"),
        (lambda log: log.assign(reward=log["reward"] - 1), {}, "where the log has -0."),
        (lambda log: log, {"policies": {"random": {"seed": [1, 2, 3]}}}, "random has a CTR of"),
    ],
)
def test_the_answer_claims_no_more_than_the_log_shows(shop_log, change, config, words):
    answer = report_of(change(shop_log), **{"policies": CHOICE} | config)["answer"]
    assert words in answer
    assert "Winner" not in answer


@pytest.mark.long
def test_the_last_line_trains_the_chosen_settings_on_everything(tmp_path, capsys):
    Shop(exploration=1.0).log(30_000).to_csv(tmp_path / "log.csv", index=False)
    policies = {"my greedy's": {"type": "epsilon-greedy", "epsilon": [0.05, 0.9], "seed": 4}, "random": {}}
    run = tmp_path / "a run's $folder"
    banditlib.replay(tmp_path / "log.csv", run, config={"policies": policies, "shards": 3}, engine="embedded")
    with pytest.warns(UserWarning, match="has learnt from .* of the 30,000 events") as caught:
        banditlib.load_model(run, "my greedy's[epsilon=0.05]")
    assert caught[0].filename == __file__

    assert main(["report", str(run)]) == 0
    command = capsys.readouterr().out.splitlines()[-1].strip()
    assert command in str(caught[0].message)
    assert main(shlex.split(command)[1:]) == 0

    trained = banditlib.open_run(f"{run}-model")
    (settings,) = trained.settings["policies"].values()
    assert (settings["type"], settings["epsilon"], settings["seed"], trained.settings["shards"]) == (
        "epsilon-greedy",
        0.05,
        4,
        3,
    )
    assert trained.item_state["updates"].sum() == 30_000
    assert capsys.readouterr().out.splitlines()[-1].strip() == f"banditlib.load_model({trained.path!r}, 'chosen')"
    with warnings.catch_warnings(action="error"):
        banditlib.load_model(trained)
        banditlib.load_model(run, "random")


@pytest.mark.long
def test_the_command_also_works_for_a_run_of_the_first_release(tmp_path_factory):
    run = unpacked("format-1", tmp_path_factory) / "table-replay" / "out"
    with pytest.warns(UserWarning, match="train it on all of them: banditlib ") as caught:
        banditlib.load_model(run, "hlinucb-pooled")
    assert main(shlex.split(str(caught[0].message).partition("them: banditlib ")[2])) == 0
    trained = banditlib.open_run(f"{run}-model")
    assert trained.settings["policies"]["hlinucb-pooled"]["hidden"] == 6  # As that run had.
    assert trained.item_state["updates"].sum() == sum(stored(run, "segments")["events"].to_pylist())
