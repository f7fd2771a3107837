"""Reading tallies through the stored totals, against adding up every segment's."""

import numpy as np
import pyarrow as pa
import pytest

from banditlib.core import tally
from banditlib.core.tally import WHOLE, Keyed, Part, Tally
from banditlib.store import tallies


def stored_run(segments, untallied=0):
    """A reader, the columns that it was asked for, and the total."""
    rng, total, rows, asked = np.random.default_rng(0), Tally(), [{}] * untallied, []
    for segment in range(untallied, segments):
        items = Keyed(pa.array([f"item-{segment}", "always"]), np.ones((2, len(tally.ITEM_COLUMNS))))
        own = Tally({Part(stretch=0): 1.0 + rng.integers(3, size=(4, 3))}, items)
        total = total.then(own)
        rows.append(tallies.tally_columns(segment, own, total))

    def read(column, first, last):
        asked.append(last + 1 - first)
        return pa.chunked_array([[row.get(column) for row in rows[first : last + 1]]], pa.binary())

    return read, asked, total


@pytest.mark.parametrize(("segments", "untallied"), [(0, 0), (3, 0), (8, 0), (8, 5), (99, 0), (99, 41)])
def test_the_total_takes_few_reads_and_the_timeline_ends_with_it(monkeypatch, segments, untallied):
    monkeypatch.setattr(tallies, "TOTAL_EVERY", 4)
    read, asked, total = stored_run(segments, untallied)
    assert tallies.packed(tallies.total_of(read, segments)) == tallies.packed(total)
    assert sum(asked) <= 4
    if segments:
        points = tallies.timeline(read, segments, total.users[WHOLE][:, 0].sum())
        assert np.array_equal(points[-1], total.users[WHOLE])
        assert (np.diff([point.sum() for point in points]) > 0).all() and len(points) >= min(segments - untallied, 10)


def test_the_items_that_were_shown_longest_ago_make_room(monkeypatch):
    monkeypatch.setattr(tally, "MAX_ITEMS", 3)
    items = stored_run(9)[-1].items
    assert dict(zip(items.keys.to_pylist(), items.sums[:, 0], strict=True)) == {"item-8": 1, "always": 9, "item-7": 1}
