import pytest

from banditlib.config import Config
from banditlib.store.local import LocalTables
from banditlib.training.upkeep import Upkeep

NAMES = list("abcdefghi")


@pytest.mark.parametrize(("interval", "most_at_once"), [(1, 9), (3, 9), (9, 1), (50, 1)])
def test_each_table_has_one_turn_in_each_interval(tmp_path, interval, most_at_once):
    upkeep = Upkeep(None, LocalTables(str(tmp_path)), NAMES, Config(upkeep_commits=interval), None, None)
    assert not any(map(upkeep.due, range(interval)))
    turns = [upkeep.due(commits) for commits in range(interval, 3 * interval)]
    assert [name for turn in turns for name in turn] == NAMES * 2
    assert max(map(len, turns)) == most_at_once
