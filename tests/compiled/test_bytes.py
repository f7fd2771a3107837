import numpy as np
import pytest

from banditlib.compiled.bytes import joined_spans


@pytest.mark.parametrize("spans", [0, 1, 30])
@pytest.mark.parametrize(
    "values",
    [np.arange(40, dtype=np.uint8), np.arange(80.0)[::2], np.ones((40, 0)), np.arange(120, dtype="f4").reshape(40, 3)],
    ids=["bytes", "strided", "no columns", "rows"],
)
def test_spans_are_joined_as_their_slices_are(values, spans):
    starts, stops = np.sort(np.random.default_rng(0).integers(41, size=(2, spans)), axis=0)
    slices = [values[start:stop] for start, stop in zip(starts, stops, strict=True)]
    offsets, joined = joined_spans(values, starts, stops)
    assert offsets.tolist() == np.cumsum([0, *map(len, slices)]).tolist()
    np.testing.assert_array_equal(joined, np.concatenate([values[:0], *slices]), strict=True)
    assert values.flags.writeable


@pytest.mark.parametrize(("start", "stop"), [(-1, 2), (3, 2), (2, 6)])
def test_a_span_outside_the_values_is_refused(start, stop):
    with pytest.raises(IndexError):
        joined_spans(np.arange(5), np.array([0, start]), np.array([5, stop]))
