"""What one worker process does for a request, and beside its requests. It knows nothing of HTTP but the statuses."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

import pyarrow as pa
from pydantic_core import to_json

from banditlib.core.errors import BanditError
from banditlib.core.messages import ARM, RECORD_KEYS
from banditlib.formats.lines import MAX_LINE_BYTES
from banditlib.formats.table.columns import fold
from banditlib.formats.table.ids import NULLS, lost_digits
from banditlib.serving.decisions import ExplainedDecision
from banditlib.serving.http.arms import Arms
from banditlib.serving.http.messages import Health, RankRequest, RewardRequest, ServiceSettings
from banditlib.serving.http.metrics import Metrics
from banditlib.serving.http.sinks import DECISIONS, REWARDS, FolderSink, Sink
from banditlib.serving.model import Model, committed_at, encoding_of, unseen_in

_NULLS = frozenset(NULLS)
_FOLDED_KEYS = frozenset(map(fold, RECORD_KEYS))

_HAND_OVER_SECONDS = 1.0
_LAST_REFRESH_SECONDS = 20.0  # A store that hangs does not keep the service from stopping.

logger = logging.getLogger(__name__)


def check_names(given: Any, role: str, allowed: Collection[str] = ()) -> None:
    """`given` is merged into a record, where `learn` reads `userId` as `user_id`."""
    for name in given if isinstance(given, dict) else ():
        if name not in allowed and fold(name) in _FOLDED_KEYS:
            raise BanditError(f"{role} cannot be named {name}, since the record needs that key")


def check_ids(user: str | None, candidates: Sequence[str]) -> None:
    if not _NULLS.isdisjoint(candidates):
        raise BanditError(f"the candidate {min(_NULLS.intersection(candidates))!r} stands for a missing value")
    ids = [user or "", *candidates]
    together = "".join(ids)
    if "+" in together or ".0" in together or ("." in together and "E" in together):  # Or else none is a float.
        for place in lost_digits(pa.array(ids)).nonzero()[0][:1]:
            raise BanditError(f"the id {ids[place]} was rounded as a number; send all its digits, as text")


class RefusedError(Exception):
    def __init__(self, status: HTTPStatus, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class ServiceWorker:
    def __init__(self, settings: ServiceSettings) -> None:
        self.metrics = Metrics()
        self._arms = Arms(settings)
        encoding = encoding_of(self._arms.models[0])
        self._feature_names = {feature.name for feature in encoding.user_columns}
        self._checks_ids = bool(encoding.whole_ids)  # Older runs and Yahoo's take any id as it is.
        self._sink = _open_sink(settings, self.metrics)
        self._refresh_seconds = settings.refresh_seconds
        self._refresh_failure: str | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Each job has a thread of its own, so a store that hangs delays no record."""
        stop = threading.Event()
        refreshing = _repeated(self._refresh, self._refresh_seconds, stop)
        handing_over = _repeated(self._sink.hand_over, _HAND_OVER_SECONDS, stop) if self._sink else None
        try:
            yield
        finally:
            stop.set()
            if self._sink and handing_over:
                handing_over.join()
                self._sink.close()
            # Python crashes if it exits while a thread is inside Arrow or Delta.
            refreshing.join(_LAST_REFRESH_SECONDS)

    def rank(self, request: RankRequest) -> dict[str, Any]:
        """The fields of a RankAnswer."""
        check_names(request.features, "a feature", self._feature_names)
        arm, of_test = self._arms.choose(request.user)
        decision = arm.rank(request)
        record = decision.record
        if self._checks_ids:
            check_ids(record["user_id"], record.get("candidates", ()))
        record.update(of_test)
        del record["reward"]  # A job that was not given the stream of rewards would learn this 0 as true.
        self._log(DECISIONS, record)
        users, items = unseen_in(arm.model, record)
        if users:
            self.metrics.unseen_users.inc()
        if items:
            self.metrics.unseen_items.inc(items)
        answer = {
            "event_id": record["event_id"],
            "items": decision.items,
            "scores": decision.scores,
            "probability": decision.probability,
            "model_version": record["model_version"],
        }
        if of_test:
            answer["arm"] = of_test[ARM]
        if isinstance(decision, ExplainedDecision):
            answer["parts"] = decision.parts
        return answer

    def reward(self, request: RewardRequest) -> dict[str, Any]:
        if self._sink is None:
            raise RefusedError(HTTPStatus.CONFLICT, "this service keeps no records; start it with --log or --kafka")
        check_names(request.outcomes, "an outcome")
        timestamp = round(time.time(), 6) if request.timestamp is None else request.timestamp
        record = {"event_id": request.event_id, "timestamp": timestamp, "reward": request.reward}
        self._log(REWARDS, record | request.outcomes)
        return {}

    def health(self) -> Health:
        newest = self._newest_model()
        age = time.time() - committed_at(newest).timestamp()
        is_refreshing = self._refresh_failure is None
        return Health(model_version=newest.segment, model_age_seconds=age, is_refreshing=is_refreshing)

    def _newest_model(self) -> Model:
        return max(self._arms.models, key=lambda model: model.segment)

    def _log(self, stream: str, record: dict[str, Any]) -> None:
        """A request whose record could not be learnt is refused."""
        if self._sink is None:
            return
        line = to_json(record)
        if len(line) >= MAX_LINE_BYTES:
            cause = f"its record would take {len(line):,} bytes, and learn reads at most {MAX_LINE_BYTES:,}"
            raise RefusedError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, cause)
        try:
            self._sink.write(stream, line)
        except OSError as error:
            raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, f"cannot keep the record: {error.strerror}") from None

    def _refresh(self) -> None:
        try:
            for model in self._arms.models:
                model.refresh()
            self._refresh_failure = None
        except Exception as error:  # Whatever it is, the last model is still whole.
            self.metrics.failed_refreshes.inc()
            if str(error) != self._refresh_failure:
                logger.warning("Still serving segment %d: %s", self._newest_model().segment, error)
            self._refresh_failure = str(error)


def _open_sink(settings: ServiceSettings, metrics: Metrics) -> Sink | None:
    if settings.kafka is not None:
        from banditlib.serving.http.kafka_sink import KafkaSink

        return KafkaSink(settings.kafka, settings.topic_prefix, metrics.lost_records.inc)
    if settings.log is None:
        return None
    try:
        return FolderSink(settings.log)
    except OSError as error:
        raise BanditError(f"cannot write to {settings.log}: {error.strerror}") from None


def _repeated(action: Callable[[], None], seconds: float, stop: threading.Event) -> threading.Thread:
    def repeat() -> None:
        while not stop.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    return thread
