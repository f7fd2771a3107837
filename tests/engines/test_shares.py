import pytest

from banditlib.engines.spark.outputs import in_shares


@pytest.mark.parametrize(("count", "sizes"), [(1, [1]), (4, [1, 1, 1, 1]), (6, [2, 2, 1, 1]), (13, [4, 3, 3, 3])])
def test_tasks_keep_their_order_and_the_longer_shares_start_first(count, sizes):
    shares = in_shares(range(count), most=4)
    assert list(map(len, shares)) == sizes
    assert [task for share in shares for task in share] == list(range(count))
