import json

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from banditlib import BanditError
from banditlib.core.encoding import Categorical, Encoding, Numeric
from banditlib.serving.features import Features
from tests.formats.references import encode_user

COLUMNS = (Numeric(name="age", mean=40.0, scale=12.5), Categorical(name="plan", categories=("1", "free", "true")))
ENCODING = Encoding(item_features=1, user_features=5, user_columns=COLUMNS)
VALUES = st.one_of(
    st.sampled_from([None, True, "free", "", "1", 1, 1.0, "33.5", "n/a", np.float32(2.5), np.int64(1), [1]]),
    st.integers(),
    st.floats(),
    st.floats(0, 100),
)


@given(VALUES, VALUES)
@example(30, " free\N{NO-BREAK SPACE}")
@example(30, "\N{FULLWIDTH DIGIT ONE}")
def test_a_visitor_is_encoded_or_refused_as_a_row_of_the_log_would_be(age, plan):
    values = {"age": age, "plan": plan}
    try:
        expected = encode_user(ENCODING, values).tolist()
    except BanditError:
        with pytest.raises(BanditError, match="the feature 'age'"):
            Features.of(ENCODING).encode(values)
    else:
        context, logged = Features.of(ENCODING).encode(values)
        assert context.tolist() == expected
        assert encode_user(ENCODING, json.loads(json.dumps(logged, allow_nan=False))).tolist() == expected


def test_the_record_names_every_feature_as_the_run_does():
    features = Features.of(ENCODING)
    assert features.encode(None)[1] == {"age": None, "plan": None}
    assert features.encode({"Age": 3})[1] == {"age": 3, "plan": None}
    assert features.encode({"age": 3, "plan": None, "city": "Oslo"})[1] == {"age": 3, "plan": None, "city": "Oslo"}


def test_what_cannot_be_meant_is_refused():
    features = Features.of(ENCODING)
    with pytest.raises(BanditError, match="has 'aeg', which the run does not use, and lacks 'age'"):
        features.encode({"aeg": 3, "plan": "free"})
    with pytest.raises(BanditError, match="must be a dict"):
        features.encode([3, "free"])
