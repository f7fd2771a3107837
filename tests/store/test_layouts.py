"""A policy whose fields have changed must not read the numbers that it stored before."""

from typing import ClassVar

import pytest

import banditlib
from banditlib.policies import Layout
from banditlib.policies.uniform_random import UniformRandom
from tests.reporting.edits import change

STORED = Layout(user={"a": (), "b": (2, 3)}, item={"c": ()}, item_sums={"d": ()})


class Changing(UniformRandom):
    fields: ClassVar[Layout] = STORED

    def layout(self, shape):
        return self.fields


CONFIG = {"engine": "embedded", "policies": {"mine": {"type": f"{__name__}:Changing"}}}


@pytest.fixture
def uses(tmp_path):
    """Each way of using the state that was stored with the layout STORED."""
    for day in (1, 2):
        (tmp_path / f"{day}.csv").write_text(f"timestamp,user_id,item_id,reward\n{day},u,a,1\n")
    run = banditlib.replay(tmp_path / "1.csv", tmp_path / "run", config=CONFIG)
    return [
        lambda: banditlib.load_model(run),
        lambda: banditlib.replay(tmp_path / "2.csv", run, config=CONFIG),
        lambda: banditlib.replay(tmp_path / "2.csv", config=CONFIG | {"start_from": run.path}),
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"user": {"b": (2, 3), "a": ()}}, r"a user record .* has a where the policy now has b\[2,3\]"),
        ({"user": {"a": (), "b": (3, 2)}}, r"has b\[2,3\] where the policy now has b\[3,2\]"),
        ({"item": {}, "item_sums": {"c": (), "d": ()}}, r"item record .* has c where the policy now has \+c"),
        ({"shared": {"e": ()}}, "a shared record .* has nothing where the policy now has e"),
    ],
)
def test_a_changed_layout_is_refused_even_at_the_same_size(uses, tmp_path, monkeypatch, changes, message):
    monkeypatch.setattr(Changing, "fields", Layout(**vars(STORED) | changes))
    for use in uses:
        with pytest.raises(banditlib.BanditError, match=message):
            use()
    assert banditlib.report(tmp_path / "run")["events"] == 1


@pytest.mark.parametrize("kind", ["user", "item", "shared"])
def test_without_a_fingerprint_a_changed_size_is_refused(uses, tmp_path, monkeypatch, kind):
    change(tmp_path / "run", "progress", "layouts", lambda text: "{}")
    monkeypatch.setattr(Changing, "fields", Layout(**vars(STORED) | {kind: {"wider": (9,)}}))
    for use in uses:
        with pytest.raises(banditlib.BanditError, match="does not fit this version of the policy"):
            use()
