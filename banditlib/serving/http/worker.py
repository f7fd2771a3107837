"""What one worker process does for a request, and beside its requests. It knows nothing of HTTP but the statuses."""

import json
import logging
import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any, TypeVar

from pydantic_core import from_json, to_json

from banditlib.core.encoding import Feature
from banditlib.core.errors import BanditError
from banditlib.core.extras import POSITION
from banditlib.core.messages import (
    AB_UNIT,
    ARM,
    CANDIDATE_IDS,
    CATALOGUE_DIGEST,
    FUTURE_SECONDS,
    NEVER_SHOWN_KEY,
    NO_ITEM,
)
from banditlib.engines.opening import open_stored_run
from banditlib.formats.table.columns import fold
from banditlib.serving.candidates import id_text
from banditlib.serving.decisions import ExplainedDecision
from banditlib.serving.http.arms import Arm, Arms
from banditlib.serving.http.checks import check_event_id, check_ids, check_names
from banditlib.serving.http.learner import is_learning
from banditlib.serving.http.messages import (
    ChoiceRequest,
    Health,
    RankRequest,
    RewardRequest,
    ServiceSettings,
    SlateRequest,
)
from banditlib.serving.http.metrics import Metrics
from banditlib.serving.http.retries import Retries
from banditlib.serving.http.sinks import DECISIONS, REWARDS, FolderSink, Sink
from banditlib.serving.model import Model, committed_at, encoding_of, unseen_in

Fields = dict[str, Any]
_Choice = TypeVar("_Choice", bound=ChoiceRequest)

# The keys of a record that do not follow from its request.
_DECIDED = ("policy", "model_version", "timestamp", "item_id", "propensity", CATALOGUE_DIGEST, ARM)
_MAX_PAGE_BYTES = 2**24
_HAND_OVER_SECONDS = 1.0
_UNHEALTHY_SECONDS = 5.0  # After that a probe decides, since a load balancer then sends no request that could.
_LAST_REFRESH_SECONDS = 20.0  # A store that hangs does not keep the service from stopping.

logger = logging.getLogger(__name__)


class RefusedError(Exception):
    def __init__(self, status: HTTPStatus, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class ServiceWorker:
    def __init__(self, settings: ServiceSettings) -> None:
        self.metrics = Metrics()
        self.settings = settings
        self._arms = Arms(settings)
        self._checks_ids = bool(encoding_of(self._arms.models[0]).whole_ids)  # Yahoo's format takes any id as it is.
        carousel = open_stored_run(settings.run).last.carousel
        self._position = carousel.column if carousel else None
        self._sink = _open_sink(settings, self.metrics)
        self._retries = Retries(settings.log or settings.shared)
        self._refresh_failure: str | None = None
        self._refused_at = -math.inf  # When a record was last not kept, unless one has been since.

    @contextmanager
    def running(self) -> Iterator[None]:
        """Each job has a thread of its own, so a store that hangs delays no record."""
        stop = threading.Event()
        refreshing = _repeated(self._refresh, self.settings.refresh_seconds, stop)
        tidying = _repeated(self._tidy, _HAND_OVER_SECONDS, stop)
        try:
            yield
        finally:
            stop.set()
            tidying.join()
            if self._sink:
                self._sink.close()
            # Python crashes if it exits while a thread is inside Arrow or Delta.
            refreshing.join(_LAST_REFRESH_SECONDS)

    def rank(self, request: RankRequest) -> dict[str, Any]:
        """The fields of a RankAnswer."""
        arm, of_test = self._arm_for(request)
        decision = arm.rank(self._completed(request, arm))
        answer = {"items": decision.items, "scores": decision.scores, "probability": decision.probability}
        if isinstance(decision, ExplainedDecision):
            answer["parts"] = decision.parts
        if self._position:
            decision.record[self._position] = 1
        return self._recorded(request, arm, of_test, answer, [decision.record])

    def slate(self, request: SlateRequest) -> dict[str, Any]:
        """The fields of a SlateAnswer."""
        arm, of_test = self._arm_for(request)
        items, scores, probabilities, records = arm.slate(self._completed(request, arm))
        if self._position:
            for record in records:
                record[self._position] = record.pop(POSITION)
        answer = {"items": items, "scores": scores, "probabilities": probabilities}
        return self._recorded(request, arm, of_test, answer, records)

    def _arm_for(self, request: ChoiceRequest) -> tuple[Arm, dict[str, Any]]:
        arm, of_test = self._arms.choose(request.user)
        if isinstance(request.features, dict):
            names = [feature.name for feature in encoding_of(arm.model).user_columns]
            check_names(request.features, "a feature", names, self._position)
        if request.event_id is not None:
            check_event_id(request.event_id)
        return arm, of_test

    def _completed(self, request: _Choice, arm: Arm) -> _Choice:
        """Where the run takes up new features, one client's choice of a name must not get another refused."""
        if not self.settings.learns:
            return request
        encoding, update = encoding_of(arm.model), Fields()
        if isinstance(request.features, dict):
            # An unknown name beside a missing one is then no slip.
            absent = {feature.name for feature in encoding.user_columns} - request.features.keys()
            spellings = {fold(name): name for name in absent} | _renamed(encoding.candidate_columns, "user")
            given = _respelt(request.features, spellings)
            update["features"] = dict.fromkeys(absent) | given
        if encoding.user_columns and dict in map(type, request.candidates or ()):
            spellings = _renamed(encoding.user_columns, "candidate")
            update["candidates"] = [
                _respelt(one, spellings, CANDIDATE_IDS) if isinstance(one, dict) else one
                for one in request.candidates or ()
            ]
        return request.model_copy(update=update) if update else request

    def _recorded(
        self, request: ChoiceRequest, arm: Arm, of_test: Fields, answer: Fields, records: list[Fields]
    ) -> Fields:
        """The whole answer, once its records are kept."""
        widest = max(records, key=lambda record: len(record.get("candidates", ()))) if len(records) > 1 else records[0]
        if self._checks_ids:
            check_ids(widest["user_id"], [*widest.get("candidates", ()), *(record["item_id"] for record in records)])
        event_id = request.event_id or widest["event_id"]
        for record in records:
            record.update(of_test, event_id=event_id)
            del record["reward"]  # A job that was not given the stream of rewards would learn this 0 as true.
        answer = {"event_id": event_id, **answer, "model_version": widest["model_version"]}
        if of_test:
            answer["arm"] = of_test[ARM]
        try:
            if request.event_id is not None:
                answer = self._as_first_decided(request, answer, records)
            self._log(DECISIONS, records)
        except OSError as error:
            raise self._unavailable(error) from None

        users, items = unseen_in(arm.model, widest)
        if users:
            self.metrics.unseen_users.inc()
        if items:
            self.metrics.unseen_items.inc(items)
        return answer

    def _as_first_decided(self, request: ChoiceRequest, answer: Fields, records: list[Fields]) -> Fields:
        """A retry writes the first records again, since a crash may have come before they were kept."""
        keys = (*_DECIDED, AB_UNIT) if request.user is None else _DECIDED
        decided = [
            answer | {"event_id": None},
            *({key: record[key] for key in keys if key in record} for record in records),
        ]
        asked = json.dumps(request.model_dump(), sort_keys=True).encode()
        first = self._retries.first_decision(answer["event_id"], asked, to_json(decided, inf_nan_mode="null"))
        if first is None:
            raise RefusedError(HTTPStatus.CONFLICT, "this event_id was used for another request")
        first_answer, *first_records = from_json(first)
        for record, then in zip(records, first_records, strict=True):
            record.update(then)
        return {**first_answer, "event_id": answer["event_id"]}

    def reward(self, request: RewardRequest) -> dict[str, Any]:
        if self._sink is None:
            raise RefusedError(HTTPStatus.CONFLICT, "this service keeps no records; start it with --log or --kafka")
        if request.never_shown and (request.reward or request.outcomes):
            raise BanditError("a decision that was never shown cannot have earned anything")
        if request.reward is None and not request.never_shown:
            raise BanditError("reward: Field required")
        check_names(request.outcomes, "an outcome")
        timestamp = round(time.time(), 6) if request.timestamp is None else request.timestamp
        if timestamp > time.time() + FUTURE_SECONDS:
            raise BanditError("the timestamp is in the future; give it in seconds since 1970")
        if request.item_id == NO_ITEM:
            raise BanditError(f"the item_id {NO_ITEM!r} stands for a missing value")
        record: Fields = {"event_id": request.event_id, "timestamp": timestamp, "reward": request.reward or 0.0}
        if request.item_id is not None:
            record["item_id"] = id_text(request.item_id, "item_id", self._checks_ids)
            check_ids(None, [record["item_id"]] if self._checks_ids else [])
        if request.never_shown:
            record[NEVER_SHOWN_KEY] = True
        try:
            self._log(REWARDS, [record | request.outcomes])
        except OSError as error:
            raise self._unavailable(error) from None
        return {}

    def health(self) -> Health:
        newest = self._newest_model()
        has_just_refused = time.monotonic() < self._refused_at + _UNHEALTHY_SECONDS
        return Health(
            model_version=newest.segment,
            model_age_seconds=time.time() - committed_at(newest).timestamp(),
            is_refreshing=self._refresh_failure is None,
            is_recording=not has_just_refused and (self._sink is None or self._sink.is_working()),
            is_learning=is_learning(self.settings.shared) if self.settings.learns else None,
        )

    def _newest_model(self) -> Model:
        return max(self._arms.models, key=lambda model: model.segment)

    def _log(self, stream: str, records: list[Fields]) -> None:
        """A request whose records could not be learnt is refused."""
        if self._sink is None:
            return
        lines, room = [], _MAX_PAGE_BYTES
        for record in records:
            line, most = to_json(record), min(self._sink.max_record_bytes, room)
            if len(line) > most:
                cause = f"its record would take {len(line):,} bytes, and learn reads at most {most:,}"
                if room < self._sink.max_record_bytes:
                    cause = f"its records would take over {_MAX_PAGE_BYTES:,} bytes, as each slot lists the candidates"
                raise RefusedError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, cause)
            lines.append(line)
            room -= len(line)
        self._sink.write(stream, lines)
        self._refused_at = -math.inf

    def _unavailable(self, error: OSError) -> RefusedError:
        self._refused_at = time.monotonic()
        return RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, f"cannot keep the record: {error.strerror}")

    def _tidy(self) -> None:
        if self._sink:
            self._sink.hand_over()
        with suppress(OSError):
            self._retries.forget_old()
        parent = multiprocessing.parent_process()
        if parent and self.settings.workers > 1 and not parent.is_alive():  # This worker would keep the port.
            os.kill(os.getpid(), signal.SIGTERM)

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


def _renamed(of_other_side: Iterable[Feature], side: str) -> dict[str, str]:
    """A record has one key for each name, so a visitor's feature and a candidate's cannot share one."""
    return {fold(feature.name): f"{side} {feature.name}" for feature in of_other_side}


def _respelt(values: Fields, spellings: dict[str, str], kept: Container[str] = ()) -> Fields:
    return {name if name in kept else spellings.get(fold(name), name): value for name, value in values.items()}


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
