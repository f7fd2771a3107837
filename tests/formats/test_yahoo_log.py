import io
from functools import partial

import pytest

from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.core.events import Events, Items
from banditlib.formats.lines import open_bytes
from banditlib.formats.yahoo.reader import fit_encoding, read_clustered
from tests.logs import only
from tests.worlds import DATA


@pytest.mark.parametrize(("name", "dialect"), [("r6a-clean.20090501", "R6A"), ("r6b-clean.20111002", "R6B")])
def test_the_encoding_has_the_widths_of_what_is_read(name, dialect):
    opener = partial(open_bytes, DATA / name)
    encoding = fit_encoding(name, opener, clusters=4)
    parsed = list(read_clustered(name, opener, encoding))
    (items,), (events,) = only(Items, parsed), only(Events, parsed)
    assert encoding.dialect == dialect
    assert (encoding.item_features, encoding.user_features) == (items.features.shape[1], events.context.shape[1])
    assert events.user_ids.to_pylist() == ["0", "1", "2", "3"]


def test_a_start_without_a_good_line_gives_no_centres_and_later_events_are_refused():
    encoding = fit_encoding("log", partial(io.BytesIO, b"not: a line\n"), clusters=4)
    assert Encoding.model_validate_json(encoding.model_dump_json()).centres == ()
    with pytest.raises(BanditError, match="too many bad lines"):
        list(read_clustered("log", partial(open_bytes, DATA / "r6a-clean.20090501"), encoding))
