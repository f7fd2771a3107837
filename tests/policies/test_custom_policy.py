"""The example in docs/guides/extend.md, run as it is printed."""

import re
from pathlib import Path

from banditlib.config import load_config
from banditlib.learning.local import LocalRun
from tests.worlds import random_world

PAGE = (Path(__file__).parents[2] / "docs" / "guides" / "extend.md").read_text(encoding="utf-8")


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def test_the_documented_policy_loads_both_ways_and_beats_random(tmp_path, monkeypatch):
    (tmp_path / "my_policies.py").write_text(block("python"), encoding="utf-8")
    (tmp_path / "run.toml").write_text(block("toml"), encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    items, events = random_world(1, count=2_000, users=2, simulated=True)
    run = LocalRun(load_config(tmp_path / "run.toml", {"window": 100}), items)

    run.feed(events)

    totals = run.metrics.group_by("policy").aggregate([("regret", "sum")]).to_pydict()
    regret = dict(zip(totals["policy"], totals["regret_sum"], strict=True))
    assert max(regret["thompson[spread=0.1]"], regret["thompson[spread=0.3]"]) < 0.6 * regret["random"]
    [named] = load_config(policies=re.findall(r"--policy (\S+)", PAGE)).variants()
    assert named.policy.name == "thompson"
