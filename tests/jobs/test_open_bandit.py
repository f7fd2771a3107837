from pathlib import Path

import pytest

import banditlib
from banditlib.config import Config
from banditlib.formats.table.settings import TableSettings
from banditlib.learning.local import LocalRun
from banditlib.store.snapshot import open_table
from tests.formats.local_table import read_log

DATA = Path(__file__).parents[3] / "shared" / "data" / "open-bandit"
needs_sample = pytest.mark.skipif(not DATA.is_dir(), reason="the Open Bandit sample is not beside the repository")


def estimates(metrics):
    total = metrics.to_pandas().sum(numeric_only=True)
    return total.weight_reward / total.events, total.weight_reward / total.weight, total.weight**2 / total.weight2


@needs_sample
def test_the_random_log_has_its_published_clicks():
    config = Config(table=TableSettings().for_open_bandit(), policies={"random": {}})
    log = read_log([DATA / "random/men/men.csv"], config, DATA / "random/men/item_context.csv")
    assert (len(log.events), log.events.reward.mean(), len(log.items.ids)) == (10_000, 0.0046, 34)
    assert log.events.pool_offsets.tolist() == [0, 34]
    assert (log.rejects, log.notices) == ([], [])
    run = LocalRun(config, log.items)
    run.feed(log.events)
    assert estimates(run.metrics) == pytest.approx((0.0046, 0.0046, 10_000))


@needs_sample
def test_the_uniform_policy_on_the_thompson_log_has_its_known_estimates(engine, tmp_path):
    banditlib.replay(DATA / "bts/men", tmp_path, policies=["random"], engine=engine)
    (segment,) = open_table(str(tmp_path), "segments").to_table().to_pylist()
    assert (segment["events"], segment["logged_reward"], segment["rejected"]) == (10_000, 69, 0)
    ips, snips, effective = estimates(open_table(str(tmp_path), "metrics").to_table())
    assert (round(ips, 9), round(snips, 9), round(effective, 2)) == (0.003008626, 0.003189423, 655.71)


def test_a_campaign_needs_its_items_beside_it(engine, tmp_path):
    (tmp_path / "men.csv").write_text("timestamp,item_id,click\n")
    with pytest.raises(banditlib.BanditError, match=r"item_context\.csv is missing"):
        banditlib.ingest(tmp_path / "men.csv", tmp_path / "log", format="open-bandit", engine=engine)


def test_settings_override_the_preset():
    settings = TableSettings(user_features=["user_feature_0"]).for_open_bandit()
    assert (settings.reward, settings.user_features) == ("click", ("user_feature_0",))
