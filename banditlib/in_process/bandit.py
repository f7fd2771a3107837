"""A policy that ranks and learns inside one program."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from banditlib.config import ConfigSource
from banditlib.core.errors import BanditError
from banditlib.core.extras import POSITION
from banditlib.core.messages import CANDIDATE_FEATURES
from banditlib.core.times import MICROSECONDS
from banditlib.formats.table.rows import MAX_REWARD
from banditlib.in_process import kernels
from banditlib.in_process.beginning import begin
from banditlib.in_process.features import NOT_FEATURES, GrowingFeatures
from banditlib.in_process.memory import Memory
from banditlib.in_process.slots import Slots
from banditlib.serving.candidates import Catalogue, catalogue_pool, id_text, listed_pool
from banditlib.serving.decisions import Decision, ExplainedDecision, Ranked, Request, Slate
from banditlib.serving.kernels import new_figures
from banditlib.serving.model import Candidate, Id
from banditlib.serving.pages import page
from banditlib.serving.requests import Requests, check_draws
from banditlib.store.paths import PathLike

_NO_OFFER = np.zeros(0, np.float32)


class Bandit:
    """Ranks candidates and learns from their rewards, with no job and no files. Threads may share it.

    `config` is a TOML file or a mapping, as for `replay`, and `items` is a table of item features. With `start_from`
    it goes on from a run, which fixes its settings. The other arguments are as in `load_model`.

    >>> bandit = banditlib.Bandit(seed=0)
    >>> for _ in range(300):
    ...     decision = bandit.rank("u7", ["a", "b", "c"])
    ...     bandit.learn(decision, reward=decision.items[0] == "b")
    >>> bandit.rank("u7", ["a", "b", "c"]).items
    ['b']
    >>> bandit.save("saved-bandit")
    """

    def __init__(
        self,
        config: ConfigSource = None,
        items: Any = None,
        *,
        policy: str | None = None,
        start_from: PathLike | None = None,
        exploration: float = 0.05,
        seed: int | None = None,
    ) -> None:
        check_draws(exploration, seed)
        self._config, table, encoding, memory = begin(config, items, policy, start_from)
        (variant,) = self._config.variants()
        self._label = variant.label
        self._exploration = float(exploration)
        self._spreads = variant.policy.spreads and exploration > 0
        self._sign = -1.0 if self._config.minimise else 1.0
        self._whole_ids = bool(encoding.whole_ids)
        self._growing = GrowingFeatures(variant, encoding, table)
        self._requests = Requests(self._growing.features, self._whole_ids, seed)
        self._use(memory)
        self._lessons = int(memory.shared["updates"][0])
        self._unanswered = 0  # Decisions.
        self._slots = Slots()
        self._catalogue = Catalogue.of(())
        self._lock = threading.Lock()

    def _use(self, memory: Memory) -> None:
        self._memory = memory
        self._rank, self._learn = memory.origin.compile(kernels.rank_one), memory.origin.compile(kernels.learn_one)

    def __repr__(self) -> str:
        return f"<Bandit {self._label} after {self._lessons:,} rewards>"

    def rank(
        self,
        user: Id | None,
        candidates: Iterable[Candidate] | None = None,
        k: int = 1,
        *,
        features: Any = None,
        exclude: Iterable[Id] | None = None,
    ) -> Decision:
        """Choose k different candidates for a user, as a loaded model does. `user` may be None."""
        request, ranked = self._ranked(user, candidates, k, features, exclude, k, decisions=1)
        return request.decision(self._label, 0, ranked)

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
        """Fill the k slots of a page, as a loaded model does. Give `learn` the slate, and a reward for each slot."""
        return page(partial(self._fill, user, features), candidates, k, exclude, pins, self._whole_ids)

    def _fill(self, user: Any, features: Any, candidates: Any, k: int, exclude: Any) -> Slate:
        request, ranked = self._ranked(user, candidates, k, features, exclude, 1, decisions=k)
        return request.slate(self._label, 0, ranked, k)

    def _ranked(
        self, user: Any, candidates: Any, k: Any, features: Any, exclude: Any, top: int, decisions: int
    ) -> tuple[Request, Ranked]:
        with self._lock:
            if candidates is None:
                pool = catalogue_pool(self._current_catalogue(), exclude, self._whole_ids)
            else:
                pool = listed_pool(candidates, exclude, self._whole_ids)
            if features is not None or pool.features:
                self._gain(features if isinstance(features, Mapping) else {}, pool.features)
            request = self._requests.new(user, pool, k, features)
            memory = self._memory
            rows, user_row = memory.rows_of(pool.ids), memory.user_row(request.user_id, keeps=False)
            visit = request.context, int(request.time * MICROSECONDS), request.key, request.offers.ravel()
            # While each reward is learnt before the next decision, no two share a model, and nothing need be spread.
            figures, places = new_figures(len(rows), self._spreads and self._unanswered > 0), np.empty(top, np.int64)
            try:
                epsilon = self._rank(memory.arrays, user_row, rows, visit, self._exploration, figures, places)
            except FloatingPointError:
                raise BanditError(f"a score of {self._label} is not a number; scale the features") from None
            self._unanswered += decisions
        return request, Ranked(places.tolist(), epsilon, figures)

    def learn(self, decision: Decision | ExplainedDecision | Slate | Mapping[str, Any], reward: Any) -> None:
        """Learn what a decision's first item earned. Call it once for each decision, with 0 for a miss.

        In place of a decision it takes its `record`, or any dict with `user_id`, `item_id` and the features.
        A slate needs a list of rewards, one for each slot.
        """
        if isinstance(decision, Slate):
            if not isinstance(reward, Sequence | np.ndarray) or len(reward) != len(decision.records):
                raise BanditError(f"a slate needs a list of {len(decision.records)} rewards, not {reward!r:.60}")
            for slot, earned in zip(decision.records, list(map(_checked, reward)), strict=True):
                self.learn(slot, earned)
            return
        record = decision.record if isinstance(decision, Decision | ExplainedDecision) else decision
        if (type(record) is not dict and not isinstance(record, Mapping)) or "item_id" not in record:
            raise BanditError(f"learn takes a decision, or a dict with user_id and item_id, not {decision!r:.80}")
        item_id = id_text(record["item_id"], "item_id", self._whole_ids)
        lesson, now = self._sign * _checked(reward), int(time.time() * MICROSECONDS)
        with self._lock:
            if record is decision:  # A decision's features are known since it was ranked.
                self._gain_from(record)
            user_id, context, offer = self._encoded(record, item_id)
            if self._growing.names and (revision := self._growing.revision(record)):
                self._use(self._memory.restated(self._config, revision))
                self._growing.begin_with(revision.new)
                self._requests = self._requests.with_features(self._growing.features)
                user_id, context, offer = self._encoded(record, item_id)
            memory = self._memory
            item_row = memory.item_rows[item_id] if item_id in memory.item_rows else int(memory.rows_of([item_id])[0])
            if POSITION in record:
                lesson /= self._slots.attention(record, item_id, lesson)
            memory.prepare(context, lesson, now)
            user_row = memory.user_row(user_id, keeps=True)
            self._lessons += 1
            self._learn(memory.arrays, user_row, item_row, (context, now, self._lessons, offer), lesson)
            self._unanswered = max(self._unanswered - 1, 0)

    def _gain(self, of_user: Mapping[Any, Any], of_candidates: Mapping[str, Any]) -> None:
        known = self._growing.names
        if not (known.issuperset(of_user) and known.issuperset(of_candidates)) and self._growing.gain(
            of_user, of_candidates
        ):
            self._requests = self._requests.with_features(self._growing.features)

    def _gain_from(self, record: Mapping[str, Any]) -> None:
        unknown = [name for name in record if name not in self._growing.names and name not in NOT_FEATURES]
        offered = record.get(CANDIDATE_FEATURES, ())
        count = len(record.get("candidates", ()))
        for name in unknown:  # Such a list could be the visitor's or the candidates'.
            if not offered and count and isinstance(record[name], list) and len(record[name]) == count:
                raise BanditError(f"rank with the feature '{name}' first, which shows whether it is the candidates'")
        self._gain({name: None for name in unknown if name not in offered}, dict.fromkeys(offered))

    def _encoded(self, record: Mapping[str, Any], item_id: str) -> tuple[str, np.ndarray, np.ndarray]:
        """The user's id, their context, and the shown item's offer."""
        features = self._growing.features
        user_id, context, _ = self._requests.visitor(record.get("user_id"), features.in_record(record))
        if not features.candidate_names:
            return user_id, context, _NO_OFFER
        lists = {name: record[name] for name in features.candidate_names if record.get(name) is not None}
        ids = [id_text(one, "a candidate", self._whole_ids) for one in record.get("candidates", ())]
        for name, values in lists.items():
            if item_id not in ids or not isinstance(values, list | tuple | np.ndarray) or len(values) != len(ids):
                raise BanditError(f"'{name}' must be a list with a value for each of the record's candidates")
        shown = {name: [values[ids.index(item_id)]] for name, values in lists.items()}
        return user_id, context, features.encode_candidates(shown, 1)[0].ravel()

    def save(self, out: PathLike) -> None:
        """Write a run for `serve`, `load_model` and any `start_from`. It may replace one that a Bandit saved."""
        from banditlib.in_process.saving import save  # A program that never saves need not wait for its imports.

        with self._lock:
            save(self._memory, self._config, self._growing.encoding, out)

    def _current_catalogue(self) -> Catalogue:
        if len(self._catalogue.ids) != len(self._memory.item_rows):
            self._catalogue = Catalogue.of(self._memory.item_rows)
        return self._catalogue


def _checked(reward: Any) -> float:
    is_number = type(reward) in (float, int, bool) or isinstance(reward, Real | np.bool_)
    if not (is_number and abs(reward) <= MAX_REWARD):
        raise BanditError(f"reward must be a number within ±{MAX_REWARD:g}, not {reward!r:.60}")
    return float(reward)
