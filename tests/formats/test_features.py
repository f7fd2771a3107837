import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from banditlib.core.encoding import Categorical, Encoding, Numeric
from banditlib.core.errors import BanditError
from banditlib.formats.table.columns import FEATURE
from banditlib.formats.table.features import Encoder
from banditlib.formats.table.values import as_text, python_text
from tests.formats.references import encode_user

FEATURES = (
    Categorical(name="plan", categories=("1", "free plan", "true")),
    Numeric(name="age", mean=0.0, scale=12.5),
    Categorical(name="unseen", categories=()),
    Numeric(name="wealth", mean=1e14, scale=1e12),
)
ENCODING = Encoding(item_features=1, user_features=6, user_columns=FEATURES)
TEXTS = ["", " ", "1", " 33.5", "N/A", "yes", "12%", "1e15", "2e15", "free plan", " free\N{NO-BREAK SPACE} plan"]
VALUES = st.one_of(st.sampled_from([None, True, 1.0, *TEXTS]), st.integers(-100, 100), st.integers(), st.floats())
ROWS = st.fixed_dictionaries({feature.name: VALUES for feature in FEATURES})


def as_columns(rows):
    texts = {feature.name: [python_text(row[feature.name]) for row in rows] for feature in FEATURES}
    return {FEATURE + name: as_text(pa.array(column, pa.string())) for name, column in texts.items()}


@given(st.lists(ROWS, max_size=6))
@example([{"plan": 1.0, "age": -0.0, "unseen": "x", "wealth": 10**15}])
@example([{"plan": None, "age": 12_500_001, "unseen": None, "wealth": None}])
def test_columns_and_single_values_give_the_references_bits_and_faults(rows):
    encoder = Encoder(FEATURES)
    _, faults = encoder.read(as_columns(rows))
    good_rows, vectors = [], []
    for number, row in enumerate(rows):
        reasons = [fault.reason for fault in faults if fault.rows[number]]
        try:
            expected = encode_user(ENCODING, row)
        except BanditError as refusal:
            assert reasons[0].startswith(str(refusal))
            with pytest.raises(BanditError, match=str(refusal)):
                encoder.encode_values(row)
        else:
            assert not reasons
            assert encoder.encode_values(row).tobytes() == expected.tobytes()
            good_rows.append(row)
            vectors.append(expected)
    matrix = encoder.encode_columns(as_columns(good_rows), len(good_rows), np.float32)
    assert matrix.tobytes() == np.array(vectors).tobytes()
