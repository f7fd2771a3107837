"""A run's model inside a service: it ranks, records what it chose, and follows the run's commits."""

import os
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple, overload

import numpy as np
import pyarrow as pa

from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError, first_line
from banditlib.core.times import MICROSECONDS
from banditlib.engines.opening import open_stored_run
from banditlib.learning.origin import Profiles
from banditlib.serving import scorer as explanation
from banditlib.serving.candidates import Catalogue, Pool, catalogue_pool, id_text, is_whole, listed_pool
from banditlib.serving.commits import (
    BEFORE_ALL,
    Mark,
    Users,
    describe,
    earlier_commit,
    marks_from,
    read_conversion,
    read_on_trial,
    read_records,
    read_shared,
    warn_if_undertrained,
)
from banditlib.serving.decisions import (
    Decision,
    Directions,
    ExplainedDecision,
    Neighbour,
    Ranked,
    Request,
    Slate,
)
from banditlib.serving.pages import page
from banditlib.serving.requests import Requests, check_draws
from banditlib.serving.scorer import Scorer, Visit
from banditlib.store.paths import PathLike
from banditlib.store.snapshot import Snapshot, open_markers, open_snapshot

Id = str | int
Candidate = Id | Mapping[str, Any]

_READ_ATTEMPTS = 3

# Guards the state of every model. A fork waits for it, so that the child never has half of a commit.
_state_lock = threading.Lock()
os.register_at_fork(before=_state_lock.acquire, after_in_parent=_state_lock.release, after_in_child=_state_lock.release)


class _Ranking(NamedTuple):
    request: Request
    ranked: Ranked
    model_version: int
    scorer: Scorer
    visit: Visit
    stored_items: list[bytes | None]


class Model:
    """One policy of a run, as of one commit. Any number of threads may share it."""

    def __init__(
        self, run: Snapshot, policy: str | None, exploration: float, seed: int | None, segment: int | None = None
    ) -> None:
        self._is_pinned = segment is not None
        self._path = run.root
        self._loaded_at = datetime.now(UTC)
        self._exploration = exploration
        self._description = describe(run, policy)
        self._scorer = Scorer(self._description)
        self._whole_ids = bool(self._description.encoding.whole_ids)
        self._requests = Requests(self._scorer.features, self._whole_ids, seed)
        self._users = Users()
        self._items: dict[str, bytes] = {}
        self._on_trial: dict[str, None] = {}
        self._profiles: Profiles = {}
        self._catalogue: Catalogue | None = None  # These two are made when they are first asked for.
        self._directions: Directions | None = None
        self._mark = Mark(BEFORE_ALL, None)
        self._refresh_locks: dict[int, threading.Lock] = {}  # By process: a fork may copy one while it is held.
        if segment is None or segment == run.last_segment:
            self._advance(run)
        else:
            with earlier_commit(run, self._scorer.label, segment) as (run, shared):
                self._load_changes(run, shared)
        _compile(self._scorer, self._shared)
        warn_if_undertrained(run, self._scorer.label, self._shared, depth=3)

    def __repr__(self) -> str:
        return f"<Model {self._scorer.label} at segment {self.segment} of {self._path}>"

    @property
    def segment(self) -> int:
        """The last segment of the run that the model has learnt from."""
        return self._mark.segment

    @overload
    def rank(
        self,
        user: Id | None,
        candidates: Iterable[Candidate] | None = ...,
        k: int = ...,
        *,
        features: Any = ...,
        exclude: Iterable[Id] | None = ...,
    ) -> Decision: ...

    @overload
    def rank(
        self,
        user: Id | None,
        candidates: Iterable[Candidate] | None = ...,
        k: int = ...,
        *,
        features: Any = ...,
        exclude: Iterable[Id] | None = ...,
        explain: bool,
    ) -> Decision | ExplainedDecision: ...

    def rank(
        self,
        user: Id | None,
        candidates: Iterable[Candidate] | None = None,
        k: int = 1,
        *,
        features: Any = None,
        exclude: Iterable[Id] | None = None,
        explain: bool = False,
    ) -> Decision | ExplainedDecision:
        """Choose k different candidates for a user. Log the decision's `record`, with the reward once it is known.

        Without `candidates` it chooses among all items that the model knows. It never chooses one in `exclude`.
        A candidate is an id, or a dict with its `id` and its own features for this visit.
        With `explain` the decision also has `parts`, which add up to each score.
        """
        return self._decide(user, candidates, k, features, exclude, explain)

    def _decide(
        self, user: Any, candidates: Any, k: Any, features: Any, exclude: Any, explain: bool, key: int | None = None
    ) -> Decision | ExplainedDecision:
        request, ranked, version, scorer, visit, stored_items = self._ranked(
            user, candidates, k, features, exclude, k, key
        )
        decision = request.decision(self._scorer.label, version, ranked)
        if not explain:
            return decision
        chosen_ids = [request.pool.ids[place] for place in ranked.places]
        chosen_items = [stored_items[place] for place in ranked.places]
        visit = visit._replace(offers=visit.offers[ranked.places]) if len(visit.offers) else visit
        return ExplainedDecision(*decision, explanation.explain(scorer, visit, chosen_ids, chosen_items))

    def slate(
        self,
        user: Id | None,
        candidates: Iterable[Candidate] | None,
        k: int,
        *,
        features: Any = None,
        exclude: Iterable[Id] | None = None,
        pins: Mapping[Id, int] | None = None,
    ) -> Slate:
        """Fill the k slots of a page. Log all of its `records`, and read them with `table.position = "position"`.

        `pins` gives some items their positions, counted from 1.
        """
        chosen = page(partial(self._fill, user, features, None), candidates, k, exclude, pins, self._whole_ids)
        for record in chosen.records:  # The ids are of one length, so that a page stays together.
            record["event_id"] += f"-{record['position']:0{len(str(k))}}"
        return chosen

    def _fill(self, user: Any, features: Any, key: int | None, candidates: Any, k: int, exclude: Any) -> Slate:
        request, ranked, version, *_ = self._ranked(user, candidates, k, features, exclude, 1, key)
        return request.slate(self._scorer.label, version, ranked, k)

    def similar(self, item: Id, k: int = 10) -> list[Neighbour]:
        """Up to k other items that appeal to the same users, nearest first. Each has an `item` and a `similarity`."""
        if not is_whole(k) or k < 1:
            raise BanditError(f"k must be a whole number from 1 up, not {k!r}")
        item_id = id_text(item, "item", self._whole_ids)
        directions = self._current_directions()
        if item_id not in directions:
            label = self._scorer.label
            if item_id not in self._items:
                raise BanditError(f"{label} does not know the item '{item_id}'")
            raise BanditError(
                f"{label} has learnt no hidden features for the item '{item_id}', so it has no neighbours"
            )
        return directions.nearest(item_id, int(k))

    def _current_directions(self) -> Directions:
        with _state_lock:
            if self._directions is not None:
                return self._directions
            items, shared, scorer = dict(self._items), self._shared, self._scorer
        ids = sorted(items)
        directions = Directions(ids, scorer.taste_vectors([items[id_] for id_ in ids], shared))
        with _state_lock:
            if self._shared is shared:  # No refresh came meanwhile.
                self._directions = directions
        return directions

    def _pool(self, candidates: Any, exclude: Any) -> Pool:
        if candidates is None:
            return catalogue_pool(self._current_catalogue(), exclude, self._whole_ids)
        return listed_pool(candidates, exclude, self._whole_ids)

    def _current_catalogue(self) -> Catalogue:
        with _state_lock:
            if self._catalogue is None:
                self._catalogue = Catalogue.of(self._items.keys() - self._on_trial.keys())
            return self._catalogue

    def _ranked(
        self, user: Any, candidates: Any, k: Any, features: Any, exclude: Any, places: int, key: int | None
    ) -> _Ranking:
        pool = self._pool(candidates, exclude)
        while True:  # Until no refresh has brought another encoding meanwhile.
            requests = self._requests
            request = requests.new(user, pool, k, features, key)
            with _state_lock:
                if requests is self._requests:
                    scorer, version, shared = self._scorer, self._mark.segment, self._shared
                    stored_user, stored_items = self._users.get(request.user_id), list(map(self._items.get, pool.ids))
                    recalled = scorer.recalled(stored_user, self._profiles)
                    break
        visitor = scorer.user(request.user_id, stored_user, shared, recalled)
        visit = Visit(shared, visitor, request.context, int(request.time * MICROSECONDS), request.key, request.offers)
        ranked = scorer.rank(visit, pool.ids, stored_items, self._exploration, places)
        return _Ranking(request, ranked, version, scorer, visit, stored_items)

    def refresh(self) -> bool:
        """Move to the run's latest commit, and say whether there was a new one. After an error the model is intact.

        A model that was loaded with a `segment` stays there.
        """
        if self._is_pinned:
            return False
        with self._refresh_locks.setdefault(os.getpid(), threading.Lock()):
            known = self._mark
            with suppress(BanditError, OSError, pa.ArrowInvalid):  # The whole reading says what is wrong.
                if marks_from(open_markers(self._path, known.segment), known.segment) == [known]:
                    return False
            return self._advance(open_snapshot(self._path, known.segment))

    def _advance(self, run: Snapshot) -> bool:
        for attempts_left in reversed(range(_READ_ATTEMPTS)):
            try:
                return self._load_changes(run)
            except (OSError, pa.ArrowInvalid) as error:
                if not attempts_left:
                    raise BanditError(f"cannot read {self._path}: {first_line(error)}") from None
            run = open_snapshot(self._path)  # A vacuum took files of the commit that was being read.
        return False

    def _load_changes(self, run: Snapshot, shared_record: bytes | None = None) -> bool:
        known = self._mark
        marks = marks_from(run, run.last_segment if known.segment == BEFORE_ALL else known.segment)
        if known.segment != BEFORE_ALL and not (marks and marks[0].is_commit_of(known)):
            raise BanditError(f"{self._path} was replaced or restored since the model was loaded; load it again")
        if marks[-1] == known:
            return False
        # No row says that a user or an item is gone. So a rollback, an erasure or a retirement has all read again.
        all_users = run.base.first_segment > known.segment or marks[-1].erasures != known.erasures
        description, scorer = self._description, self._scorer
        if all_users and run.encoding != description.encoding:
            description = describe(run, scorer.label)
            scorer = Scorer(description)
        description.check_layout(run)
        conversion = None if shared_record else read_conversion(run, description)
        all_items = all_users or run.base.retired_in > known.segment or conversion is not None
        users = read_records(run, "user", scorer.label, BEFORE_ALL if all_users else known.segment)
        if conversion:
            items, shared_record = conversion.items, conversion.shared
        else:
            items = read_records(run, "item", scorer.label, BEFORE_ALL if all_items else known.segment)
            scorer.check("user", next(iter(users.values()), None))
        scorer.check("item", next(iter(items.values()), None))
        shared = scorer.shared(shared_record or read_shared(run, scorer.label))
        profiles = scorer.profiles(items.values())
        has_other_items = all_items or not items.keys() <= self._items.keys()
        on_trial = self._on_trial
        if has_other_items or not on_trial.keys().isdisjoint(items):
            on_trial = read_on_trial(run, known.segment, on_trial)
        requests = self._requests
        if scorer is not self._scorer:
            _compile(scorer, shared)
            requests = requests.with_features(scorer.features)
        with _state_lock:
            self._description, self._scorer, self._requests = description, scorer, requests
            self._catalogue = self._catalogue if on_trial is self._on_trial else None
            self._on_trial = on_trial
            self._directions = None
            self._users.update(users, all_users, conversion)
            self._items = items if all_items else _updated(self._items, items)
            self._profiles = profiles if all_items else _updated(self._profiles, profiles)
            self._shared, self._mark = shared, marks[-1]
        return True


def _compile(scorer: Scorer, shared: np.ndarray) -> None:
    """Rank once, so that the first visitor does not wait for the compiler."""
    context, _ = scorer.features.encode(None)
    offers, _ = scorer.features.encode_candidates({}, 1)
    user = scorer.user("0", scorer.user("0", None, shared).tobytes(), shared)
    scorer.rank(Visit(shared, user, context, 0, 0, offers), ["0"], [None], exploration=0.0, k=1)
    if scorer.features.centres is not None:
        scorer.features.cluster(context)


def checked_request(
    model: Model, user: Any, candidates: Any, k: Any, features: Any, exclude: Any, key: int | None
) -> Request:
    """For those who choose without the model's scores."""
    return model._requests.new(user, model._pool(candidates, exclude), k, features, key)


# As `rank`, and as `slate` without its positions, with a key that may fix the draws.
decide, fill = Model._decide, Model._fill


def encoding_of(model: Model) -> Encoding:
    return model._description.encoding


def user_text(model: Model, user: Any) -> str:
    return id_text(user, "user", model._whole_ids)


def unseen_in(model: Model, record: dict[str, Any]) -> tuple[int, int]:
    """How many of a decision's users and candidates the model lacks. An anonymous visitor is not counted."""
    user, candidates = record["user_id"], record.get("candidates", ())
    known_items = sum(map(model._items.__contains__, candidates))
    return int(user is not None and user not in model._users.stored), len(candidates) - known_items


def committed_at(model: Model) -> datetime:
    """A version in the middle of a commit has no time of its own, and counts as made when it was loaded."""
    return model._mark.committed_at or model._loaded_at


def _updated(records: dict[Any, bytes], changes: dict[Any, bytes]) -> dict[Any, bytes]:
    records.update(changes)
    return records


def load_model(
    run: PathLike,
    policy: str | None = None,
    *,
    exploration: float = 0.05,
    seed: int | None = None,
    segment: int | None = None,
) -> Model:
    """Load a policy from the latest commit of a run, without a JVM. `policy` may be left out if the run has one.

    At least the share `exploration` of first items is drawn uniformly, so that the records can evaluate any policy.
    A `seed` makes the draws of a sequence of calls repeatable. It warns of a policy that saw little of its log.
    A `segment` pins the model to what it was after that one.

    >>> model = banditlib.load_model("run", "linucb")
    >>> decision = model.rank("u7", ["a", "b", "c"], k=2, exclude=["c"])
    >>> sorted(decision.items)
    ['a', 'b']
    >>> decision.record["item_id"] == decision.items[0]
    True
    """
    check_draws(exploration, seed)
    snapshot = open_stored_run(run)
    if segment is not None and not (is_whole(segment) and 0 <= segment <= snapshot.last_segment):
        raise BanditError(f"{snapshot.root} has the segments 0 to {snapshot.last_segment}, and not {segment!r}")
    return Model(snapshot, policy, float(exploration), _plain(seed), _plain(segment))


def _plain(number: int | None) -> int | None:
    return None if number is None else int(number)
