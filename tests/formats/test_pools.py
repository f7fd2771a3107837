import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from banditlib.formats.pools import check_pools, distinct_pools, places_in_pools


@given(st.lists(st.lists(st.integers(0, 5), max_size=5), min_size=1, max_size=30), st.integers(0, 5))
def test_pools_are_sorted_and_shared(pools, wanted):
    offsets = np.cumsum([0, *map(len, pools)])
    offsets, items, numbers, repeats = distinct_pools(offsets, np.array([i for pool in pools for i in pool], np.int32))
    assert [items[offsets[n] : offsets[n + 1]].tolist() for n in numbers] == [sorted(pool) for pool in pools]
    assert repeats[numbers].tolist() == [len(set(pool)) < len(pool) for pool in pools]
    assert (~repeats).sum() == len({frozenset(pool) for pool in pools if len(set(pool)) == len(pool)})
    places = places_in_pools(offsets, items, numbers, np.full(len(pools), wanted, np.int32))
    assert places.tolist() == [sorted(pool).index(wanted) if wanted in pool else -1 for pool in pools]


def test_long_pools_are_sorted_and_searched():
    rng = np.random.default_rng(0)
    pools = [rng.permutation(900)[:size].astype(np.int32) for size in (65, 3, 700, 64, 129)]
    offsets, items, numbers, _ = distinct_pools(np.cumsum([0, *map(len, pools)]), np.concatenate(pools))
    for pool, number in zip(map(sorted, pools), numbers, strict=True):
        places = places_in_pools(offsets, items, np.full(900, number), np.arange(900, dtype=np.int32))
        assert places.tolist() == [pool.index(item) if item in pool else -1 for item in range(900)]


@given(st.lists(st.tuples(st.lists(st.integers(0, 5), max_size=5), st.integers(0, 5))))
def test_repeats_and_absent_items_are_found(events):
    offsets = np.cumsum([0] + [len(pool) for pool, _ in events])
    items = np.array([item for pool, _ in events for item in pool], np.int32)
    repeats, absent = check_pools(offsets, items, np.array([shown for _, shown in events], np.int32), 6)
    assert repeats.tolist() == [len(set(pool)) < len(pool) for pool, _ in events]
    assert absent.tolist() == [shown not in pool for pool, shown in events]
