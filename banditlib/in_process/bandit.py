"""A policy that ranks and learns inside one program."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from banditlib.config import Config, load_config
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.core.markers import DEFAULT_POLICY
from banditlib.core.times import MICROSECONDS
from banditlib.engines.opening import open_stored_run
from banditlib.formats.table.rows import MAX_REWARD
from banditlib.formats.table.settings import TableSettings
from banditlib.in_process import kernels
from banditlib.in_process.features import NOT_FEATURES, GrowingFeatures
from banditlib.in_process.memory import Memory
from banditlib.policies.fixed import FixedPolicy
from banditlib.serving.candidates import Catalogue, catalogue_pool, id_text, listed_pool
from banditlib.serving.commits import Description, describe, read_whole
from banditlib.serving.decisions import Decision, ExplainedDecision, Ranked
from banditlib.serving.kernels import new_figures
from banditlib.serving.model import Candidate, Id
from banditlib.serving.requests import Requests, check_draws
from banditlib.store.paths import PathLike
from banditlib.training.checks import run_settings

# A Bandit learns every reward that it is given, in order.
_SEQUENTIAL = {"shards": 1, "item_updates": "shard-copy", "learn_from": "all", "learning_share": 1.0}
_NO_FEATURES = Encoding(item_features=1, user_features=1, whole_ids=True)
_NO_OFFER = np.zeros(0, np.float32)


class Bandit:
    """Ranks candidates and learns from their rewards, with no job and no files. Threads may share it.

    `policy` is a name, and `settings` are those of its section. With `start_from` it goes on from a run, which fixes
    its settings; `policy` is then a label of that run. `categorical` and `words` are as in `[table]`.
    The other arguments are as in `load_model`.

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
        policy: str | None = None,
        *,
        start_from: PathLike | None = None,
        exploration: float = 0.05,
        seed: int | None = None,
        minimise: bool = False,
        categorical: Sequence[str] = (),
        words: Sequence[str] = (),
        **settings: Any,
    ) -> None:
        check_draws(exploration, seed)
        if start_from is None:
            self._config, encoding = _new_config(policy or DEFAULT_POLICY, settings, minimise), _NO_FEATURES
            memory = Memory(self._config.variants()[0], self._config.shape_of(encoding))
        elif settings or minimise:
            raise BanditError(f"start_from fixes the settings, so {min(settings, default='minimise')} cannot be given")
        else:
            self._config, encoding, memory = _stored(start_from, policy)
        (variant,) = self._config.variants()
        self._label = variant.label
        self._exploration = float(exploration)
        self._spreads = variant.policy.spreads and exploration > 0
        self._sign = -1.0 if self._config.minimise else 1.0
        self._whole_ids = bool(encoding.whole_ids)
        table = TableSettings.parse({"categorical": categorical, "words": words})
        self._growing = GrowingFeatures(variant, encoding, table)
        self._requests = Requests(self._growing.features, self._whole_ids, seed)
        self._use(memory)
        self._lessons = int(memory.shared["updates"][0])
        self._unanswered = 0  # Decisions.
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
            figures, places = new_figures(len(rows), self._spreads and self._unanswered > 0), np.empty(k, np.int64)
            try:
                epsilon = self._rank(memory.arrays, user_row, rows, visit, self._exploration, figures, places)
            except FloatingPointError:
                raise BanditError(f"a score of {self._label} is not a number; scale the features") from None
            self._unanswered += 1
        return request.decision(self._label, 0, Ranked(places.tolist(), epsilon, figures))

    def learn(self, decision: Decision | ExplainedDecision | Mapping[str, Any], reward: float) -> None:
        """Learn what a decision's first item earned. Call it once for each decision, with 0 for a miss.

        In place of a decision it takes its `record`, or any dict with `user_id`, `item_id` and the features.
        """
        record = decision.record if isinstance(decision, Decision | ExplainedDecision) else decision
        if (type(record) is not dict and not isinstance(record, Mapping)) or "item_id" not in record:
            raise BanditError(f"learn takes a decision, or a dict with user_id and item_id, not {decision!r:.80}")
        is_number = type(reward) in (float, int, bool) or isinstance(reward, Real | np.bool_)
        if not (is_number and abs(reward) <= MAX_REWARD):
            raise BanditError(f"reward must be a number within ±{MAX_REWARD:g}, not {reward!r:.60}")
        item_id = id_text(record["item_id"], "item_id", self._whole_ids)
        lesson, now = self._sign * float(reward), int(time.time() * MICROSECONDS)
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
        """A list that is as long as the record's candidates could be the visitor's or theirs."""
        count = len(record.get("candidates", ()))
        unknown = record.keys() - self._growing.names - NOT_FEATURES
        for name in unknown:
            if count and isinstance(record[name], list) and len(record[name]) == count:
                raise BanditError(f"rank with the feature '{name}' first, which shows whether it is the candidates'")
        self._gain({name: None for name in record if name in unknown}, {})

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

    def save(self, path: PathLike) -> None:
        """Write a run for `serve`, `load_model` and any `start_from`. It may replace one that a Bandit saved."""
        from banditlib.in_process.saving import save  # A program that never saves need not wait for its imports.

        with self._lock:
            save(self._memory, self._config, self._growing.encoding, path)

    def _current_catalogue(self) -> Catalogue:
        if len(self._catalogue.ids) != len(self._memory.item_rows):
            self._catalogue = Catalogue.of(self._memory.item_rows)
        return self._catalogue


def _new_config(policy: str, settings: dict[str, Any], minimise: bool) -> Config:
    """With every setting spelt out, so that the saved run has those that the Bandit had."""
    config = load_config(_SEQUENTIAL | {"policies": {policy: settings}, "minimise": minimise})
    config.refuse_removed_settings()
    variant, *others = config.variants()
    if others or isinstance(variant.policy, FixedPolicy):
        raise BanditError("a Bandit is one policy that learns, with one value for each setting")
    return Config.of_run(run_settings(config.sized(config.shape(1, 1), item_count=0)), [variant.label])


def _stored(path: PathLike, policy: str | None) -> tuple[Config, Encoding, Memory]:
    run = open_stored_run(path)
    stored = describe(run, policy)
    config = Config.of_run(run.settings | _SEQUENTIAL, [stored.variant.label])
    own = Description(stored.variant, stored.shape._replace(merged=False), stored.encoding)
    own.check_layout(run)
    memory = Memory(own.variant, own.shape)
    memory.restore(*read_whole(run, stored))
    return config, stored.encoding, memory
