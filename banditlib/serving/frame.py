"""Scoring a Spark DataFrame on the executors, with the users' state joined to its rows."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.compiled.draws import text_keys
from banditlib.core.errors import BanditError
from banditlib.core.times import MICROSECONDS
from banditlib.engines.opening import open_stored_run
from banditlib.engines.spark.scoring import FrameToScore, Scoring
from banditlib.formats.clusters import nearest_centres
from banditlib.formats.table.columns import OFFERED
from banditlib.formats.table.ids import whole_ids
from banditlib.formats.table.offers import as_offered, encode_offers, offer_faults
from banditlib.formats.table.values import as_id_lists, as_text, lengths_of
from banditlib.learning.origin import Profiles
from banditlib.serving.commits import (
    BEFORE_ALL,
    Description,
    describe,
    read_conversion,
    read_records,
    read_shared,
    warn_if_undertrained,
)
from banditlib.serving.features import NO_OFFERS, Features
from banditlib.serving.scorer import Scorer
from banditlib.store.migrate.editions import Conversion
from banditlib.store.migrate.state import converted_users
from banditlib.store.paths import PathLike

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class _Commit(NamedTuple):
    """All that an executor needs but the users."""

    description: Description
    shared: bytes | None
    items: dict[str, bytes]
    time: int
    conversion: Conversion | None
    has_single_items: bool  # And not lists of candidates.


def score_frame(run: PathLike, frame: "DataFrame", policy: str | None = None) -> "DataFrame":
    """`frame` with a `score` for its `item_id`, or else with `scores` for its list of `candidates`.

    Rows name their user in `user_id`, and have the run's user and candidate features as columns. Where users are
    clusters, the features are enough. The result stays tied to the run's latest commit as of this call.

    >>> columns = "user_id string, item_id string, context array<double>"
    >>> pairs = spark.createDataFrame([("u7", "a", [0.2, 0.2, 0.2, 0.2, 0.2, 1.0])], columns)
    >>> banditlib.score_frame("run", pairs, "linucb").columns
    ['user_id', 'item_id', 'context', 'score']
    """
    rows = FrameToScore(frame)
    snapshot = open_stored_run(run)
    description = describe(snapshot, policy)
    scorer = Scorer(description)
    if not rows.has_user_ids and scorer.features.centres is None:
        raise rows.lacks("the column 'user_id'")
    needs_features = not rows.has_user_ids or description.variant.policy.uses_context

    conversion = read_conversion(snapshot, description)
    items = conversion.items if conversion else read_records(snapshot, "item", scorer.label, BEFORE_ALL)
    shared = conversion.shared if conversion else read_shared(snapshot, scorer.label)
    scorer.check("item", next(iter(items.values()), None))
    commit = _Commit(description, shared, items, int(time.time() * MICROSECONDS), conversion, rows.has_single_items)
    warn_if_undertrained(snapshot, scorer.label, scorer.shared(commit.shared), depth=2)
    scoring = Scoring(snapshot, scorer.label, commit, _name_users, _score)
    names = [*scorer.features.names, *scorer.features.candidate_names]
    return rows.scored(scoring, names if needs_features else [])


def _name_users(commit: _Commit, batches: Iterator[tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
    features = Features.of(commit.description.encoding)
    for users, *given in batches:
        yield _user_ids(features, _as_logged(commit, as_text(users)), given[: len(features.names)])


def _score(commit: _Commit, batches: Iterator[tuple[pa.Array, ...]]) -> Iterator[pa.Array]:
    scorer = Scorer(commit.description)
    profiles = scorer.profiles(commit.items.values())
    for users, states, lists, *given in batches:
        yield _score_batch(scorer, commit, profiles, users, _stored_users(commit, users, states), lists, given)


def _stored_users(commit: _Commit, users: pa.Array, states: pa.Array) -> list[bytes | None]:
    stored: list[bytes | None] = states.to_pylist()
    if commit.conversion is None:
        return stored
    ids = users.filter(states.is_valid()).to_pylist()
    converted = iter(converted_users(commit.conversion, ids, filter(None, stored)))
    return [record and next(converted) for record in stored]


def _as_logged(commit: _Commit, ids: pa.Array) -> pa.Array:
    return whole_ids(ids) if commit.description.encoding.whole_ids else ids


def _user_ids(features: Features, ids: pa.Array, given: Sequence[pa.Array]) -> pa.Array:
    if not ids.null_count or features.centres is None or len(given) < len(features.names):
        return ids
    clusters = nearest_centres(features.encode_rows(given, len(ids)), features.centres)
    return ids.fill_null(pa.array(clusters).cast(pa.string()))


def _offers(commit: _Commit, given: Sequence[pa.Array], sizes: np.ndarray) -> np.ndarray:
    encoding = commit.description.encoding
    if commit.has_single_items:
        given = [pa.ListArray.from_arrays(np.arange(len(own) + 1, dtype=np.int32), own) for own in given]
    lists = {OFFERED + one.name: as_offered(own) for one, own in zip(encoding.candidate_columns, given, strict=True)}
    for fault in offer_faults(lists, sizes, encoding):
        if fault.rows.any():
            raise BanditError(f"{fault.reason}: {str(fault.text[fault.first_row])[:100]}")
    return encode_offers(lists, sizes, encoding)[0] if lists else NO_OFFERS


def _score_batch(
    scorer: Scorer,
    commit: _Commit,
    profiles: Profiles,
    users: pa.Array,
    stored_users: list[bytes | None],
    lists: pa.Array,
    given: Sequence[Any],
) -> pa.Array:
    """A score is null where the user or the item is."""
    count = len(users)
    if not count:
        return pa.array([], pa.list_(pa.float64()))
    contexts = np.zeros((count, commit.description.shape.user_features), np.float32)
    pools, offers = as_id_lists(lists, None), NO_OFFERS
    if commit.description.variant.policy.uses_context:
        of_users = len(scorer.features.names)
        contexts = scorer.features.encode_rows(given[:of_users], count)
        offers = _offers(commit, given[of_users:], lengths_of(pools))

    offsets = pools.offsets.to_numpy().astype(np.int64)
    entries = _as_logged(commit, pools.flatten())
    numbered = entries.fill_null("?").dictionary_encode()
    item_ids = numbered.dictionary.to_pylist()

    user_ids = users.fill_null("?")
    scorer.check("user", next(filter(None, stored_users), None))
    shared = scorer.shared(commit.shared)
    scores = scorer.score(
        shared,
        scorer.users(user_ids, stored_users, shared, profiles),
        scorer.items(item_ids, list(map(commit.items.get, item_ids)), shared),
        contexts,
        commit.time,
        text_keys(user_ids),  # A policy that samples gives all rows of one user the same draw.
        offsets,
        numbered.indices.to_numpy().astype(np.uint32),
        offers,
    )
    unnamed = np.repeat(users.is_null().to_numpy(zero_copy_only=False), np.diff(offsets))
    unnamed |= entries.is_null().to_numpy(zero_copy_only=False)
    return pa.ListArray.from_arrays(offsets.astype(np.int32), pa.array(scores, mask=unnamed), mask=pools.is_null())
