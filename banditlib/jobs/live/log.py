"""A log that grows by one segment for each micro-batch of messages."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from banditlib.backends.base import Backend
from banditlib.backends.live import Clock, Join, LiveBackend, LiveFile, MicroBatch
from banditlib.backends.outcome import Outcome
from banditlib.config import Config
from banditlib.core.errors import BanditError
from banditlib.core.events import MICROSECONDS, Items
from banditlib.core.live_settings import LiveSettings, SourceSettings
from banditlib.core.markers import AB_DECISIONS, RETIRED_ITEMS, Notice, SegmentMarker
from banditlib.jobs.chores import Chores
from banditlib.jobs.ingestion.log import LogWriter
from banditlib.jobs.ingestion.summary import Summary
from banditlib.jobs.keeping import with_kept_columns
from banditlib.jobs.live.catalogues import Catalogues
from banditlib.jobs.live.checkpoint import CHECKPOINT, Checkpoint
from banditlib.jobs.live.delta_watcher import DeltaWatcher
from banditlib.jobs.live.folder_watcher import FolderWatcher
from banditlib.jobs.live.id_index import IdIndex, IndexFile
from banditlib.jobs.live.items_table import LiveItems
from banditlib.jobs.live.joiner import Joiner, StoredMessages
from banditlib.jobs.live.kafka_watcher import LOST_OFFSETS, RESET_OFFSETS, KafkaWatcher
from banditlib.jobs.live.lanes import Lane, read_lanes
from banditlib.jobs.live.parsing import parse_payloads, survey_payloads
from banditlib.jobs.live.position import Position
from banditlib.jobs.live.retirement import Retirement
from banditlib.jobs.live.tasks import CHUNK_MESSAGES, KeptMessages, Offered, SegmentMaker
from banditlib.jobs.live.watcher import Review, Watcher
from banditlib.jobs.widths import check_widths
from banditlib.readers.messages import MessageParser, table_encoding
from banditlib.readers.table.settings import TableSettings
from banditlib.store.direct import DirectTables
from banditlib.store.history import LogHistory
from banditlib.store.log import SegmentItems
from banditlib.store.paths import normalise
from banditlib.store.schemas import ARM_SUMS, MESSAGES, SIGHTINGS
from banditlib.store.tables import NewRows, Tables, restored_error

UNREADABLE_ITEMS = "the items table was changed and could not be read, so the one before it was used"
_FUTURE_SECONDS = 300  # How far a producer's clock may run ahead of the driver's, at most.
_NAMED_LOSSES = 10

logger = logging.getLogger(__name__)


class LostMessagesError(BanditError):
    """The log has recorded the loss, in a segment that is not learnt yet."""


class Added(NamedTuple):
    marker: SegmentMarker
    items: SegmentItems


class LiveLog:
    def __init__(
        self, backend: LiveBackend, run: Tables, config: Config, live: LiveSettings, chores: Chores, indexing: Chores
    ) -> None:
        """Check the log against its checkpoint, and clear away any unfinished commit."""
        self._backend = backend
        self._run = run
        self._config = config
        self._live = live
        self._chores = chores
        self._table = live_table(config, live)
        self._wait = round(live.wait_seconds * MICROSECONDS)
        self._warned: set[str] = set()

        history = LogHistory(run)
        if history and history.last.stream is None:
            raise BanditError(f"{run.root} holds a replay; give `learn` a new --out, with start_from to begin there")
        self._position = Position.of(history)
        self._undone = history.undone()
        checkpoint = Checkpoint(backend.files, run.root)
        self._position.check_checkpoint(checkpoint, run.root)
        self._check_messages()
        settings = _settings(config, self._table, live)
        self._log = LogWriter(backend, run, settings, config, inherits_items=True, history=history)
        clear_unfinished_messages(run, len(history))

        self._items = LiveItems(backend, config, self._log)
        self._encoding = self._log.encoding or self._items.fit_encoding()
        check_widths(config, self._encoding)
        self._watchers = _watchers(backend, checkpoint, live, history)
        self._retirement = Retirement(run, live.retire_hours, self._position.clock)
        self._catalogues = Catalogues(run, self._log.count, self._log.items)
        self._index = None
        if isinstance(run, DirectTables):
            forgotten = Clock(self._position.clock, self._position.clock, self._wait).forgotten
            self._index = IdIndex(backend, run, indexing, self._outcome_places(), forgotten)

    def begin(self) -> None:
        """Commit an empty first segment, so that a service can load a model before there is any traffic."""
        if self._log.count:
            return
        self._items.read(self._encoding)
        self._commit("start", Outcome([]), Review(self._position))

    def add(self, batch: MicroBatch, turn: Callable[[], AbstractContextManager[None]]) -> Added | None:
        """Store a micro-batch, unless it is stored already. It is parsed at once, and the rest waits for its `turn`."""
        before = self._position
        if before.query not in (None, batch.query):
            raise BanditError(f"the checkpoint of {self._run.root} is another run's. {before.advice(self._run.root)}")
        if batch.number <= before.batch:
            return None

        self._items.read(self._encoding)
        parser = self._parser()
        review = Review(before)
        with batch.parse(partial(parse_payloads, parser), self._files_of(batch, review), self._run) as parsed, turn():
            lanes = read_lanes(parsed.lanes())
            self._review(batch, lanes, parser, review)
            clock = Clock(before.clock, review.position.clock, self._wait)
            with parsed.join(self._join(clock, review, sum(lane.accepted for lane in lanes))) as outcome:
                added = self._commit(_batch_name(batch.number), outcome, review)
                if self._index:
                    self._index.add(outcome.results(IndexFile), clock.forgotten)

        if self._log.count % self._config.upkeep_commits == 0:
            self._chores.add("old messages", partial(self._forget, clock, self._position, self._log.count))
        return added

    def _join(self, clock: Clock, review: Review, new_messages: int) -> Join:
        two_streams = self._live.rewards is not None
        in_order = not self._live.impressions.kafka  # A partition has an order of its own, and files have none.
        rule, places = self._table.combine_rewards, self._outcome_places()
        joiner = Joiner(self._log.count, clock, two_streams, in_order, rule, places, review.copies, undone=self._undone)
        if self._index:
            stirring = self._index.files_of_messages(joiner.stirring_times())
            joiner = replace(joiner, stored=StoredMessages(self._index.view(), stirring))
        tasks = min(max(math.ceil(new_messages / CHUNK_MESSAGES), 1), self._backend.cores)
        maker = SegmentMaker(joiner, table_encoding(self._encoding), self._table, self._catalogues.by_digest)
        return Join(maker, tasks, clock, two_streams, new_messages, any_stored=self._position.messages > 0)

    def _forget(self, clock: Clock, position: Position, segments: int) -> None:
        """The last messages stay, since a job that starts checks the table by them."""
        if position.messages:
            self._run.discard_until("messages", clock.forgotten, position.messages_segment)
        if self._retirement.period and self._run.exists("sightings"):
            self._run.discard_until("sightings", self._retirement.outdated(clock.after), segments)

    def look_around(self) -> None:
        """Between micro-batches: tell of what starts none. Notices get a segment without events."""
        self._items.warn_of_waiting_changes(self._encoding)
        review = Review(self._position)
        for watcher in self._watchers:
            watcher.between_batches(review)
        if review.notices:
            self._commit("notices", Outcome([]), review)

    def _files_of(self, batch: MicroBatch, review: Review) -> list[LiveFile]:
        files = []
        for watcher in self._watchers:
            files += [LiveFile(file, watcher.is_reward) for file in watcher.files_of(batch.number, review)]
        return files

    def _review(self, batch: MicroBatch, lanes: Sequence[Lane], parser: MessageParser, review: Review) -> None:
        """Fill in the notices, and the position after this batch."""
        for watcher in self._watchers:
            own = [lane for lane in lanes if lane.is_reward == watcher.is_reward]
            watcher.after_batch(batch.number, own, partial(survey_payloads, parser), review)
        if review.refusals:
            raise self._recorded_loss(batch, review)
        review.notices += [notice for lane in lanes for notice in lane.notices]
        moved = review.position.with_clock(lanes, review.limits)
        review.position = replace(moved, query=batch.query, batch=batch.number)

    def _recorded_loss(self, batch: MicroBatch, review: Review) -> LostMessagesError:
        """The batch itself is not stored, so it comes again when the job is next started."""
        losses = [notice for notice in review.notices if notice.message in (LOST_OFFSETS, RESET_OFFSETS)]
        if losses:
            position = replace(self._position, lost_until=review.position.lost_until, refused_batch=batch.number)
            self._commit("notices", Outcome([]), Review(position, notices=losses))
        causes = "; ".join(review.refusals[:_NAMED_LOSSES])
        more = "; and more" if len(review.refusals) > _NAMED_LOSSES else ""
        return LostMessagesError(
            f"{causes}{more}. The run's report records this. "
            f"To go on without those messages, set {' and '.join(sorted(review.fixes))}"
        )

    def _check_messages(self) -> None:
        promised, segment = self._position.messages, self._position.messages_segment
        if promised and self._run.count("messages", segment, segment) != promised:
            raise restored_error(self._run.root, "messages", "segments")

    def _parser(self) -> MessageParser:
        live = self._live
        lead_seconds = min(_FUTURE_SECONDS, live.wait_seconds / 2)
        latest_time = round((time.time() + lead_seconds) * MICROSECONDS)
        encoding = table_encoding(self._encoding)
        return MessageParser(self._table, self._event_id_column(), live.rewards is not None, encoding, latest_time)

    def _outcome_places(self) -> tuple[int, ...]:
        """In the list `features` of a message from the stream of rewards."""
        first = len(table_encoding(self._encoding).user_columns)
        return tuple(range(first, first + len(self._table.outcomes))) if self._live.rewards else ()

    def _event_id_column(self) -> str:
        """Either section may name it. Two streams cannot do without it."""
        in_table = self._config.table.event_id
        is_default = self._live.event_id == LiveSettings.model_fields["event_id"].default
        if is_default and (in_table or (in_table == "" and self._live.rewards is None)):
            return in_table
        return self._live.event_id

    def _commit(self, name: str, outcome: Outcome, review: Review) -> Added:
        position = review.position
        summary = Summary(self._log.count, name, outcome)
        summary.raise_refusal()
        self._items.describe(outcome.results(Offered), self._encoding, summary)
        if self._items.fault:
            summary.notice(Notice(UNREADABLE_ITEMS, self._items.fault))
        for notice in review.notices:
            summary.notice(notice)

        known, listed = self._log.items, self._items.unsaved
        clock = Clock(self._position.clock, position.clock, self._wait)
        retired = self._retirement.retiring(summary.segment, clock, summary.items, known, self._items.listed or ())
        if retired:
            summary.notice(Notice(RETIRED_ITEMS, "", len(retired)))
        changed = self._log.changed_by(listed) if listed else {}
        before = {item_id: known[item_id] for item_id in (*summary.items, *changed) if item_id in known}
        # Only the items table changes the features of a stored item, so of those found only the new ones matter.
        found = summary.items | (listed.by_id() if listed else {})
        summary.items = {item_id: row for item_id, row in found.items() if item_id not in known}
        added = summary.items | changed

        others: dict[str, NewRows] = {}
        if kept := sum(result.count for result in outcome.results(KeptMessages)):
            position = replace(position, messages_segment=summary.segment, messages=kept)
            others["messages"] = outcome.rows("messages")
        if len(sightings := self._retirement.take_unsaved()):
            others["sightings"] = sightings
        resets = dict.fromkeys(retired)
        marker = self._log.mark(summary, name, self._encoding, review.files, listed, position.to_json(), resets)
        if any(notice.message == AB_DECISIONS for notice in marker.notices):
            others["arm_sums"] = outcome.rows("arm_sums")
        self._log.commit(outcome, [marker], others)
        self._position = position
        self._items.saved()
        if marker.items:
            self._catalogues.follow(self._log.items)
        self._warn_of(review.notices)
        width = self._encoding.item_features
        retired_ids = pa.array(sorted(retired), pa.string())
        return Added(marker, SegmentItems(Items.of(before, width), Items.of(added, width), retired_ids))

    def _warn_of(self, notices: Sequence[Notice]) -> None:
        """What has no subject can recur in every micro-batch, so each notice is logged once. The report counts all."""
        for notice in notices:
            text = f"{notice.message}: {notice.subject}" if notice.subject else notice.message
            if text not in self._warned:
                self._warned.add(text)
                logger.warning("%s%s", text[0].upper(), text[1:])


def live_table(config: Config, live: LiveSettings) -> TableSettings:
    if not config.table.timestamp:
        raise BanditError('learn needs the time of each impression, so table.timestamp cannot be ""')
    if config.table.combine_rewards and live.rewards is None:
        raise BanditError(
            "table.combine_rewards needs a [live.rewards] stream: with one stream, an event is learnt as soon as its "
            "first message comes"
        )
    return with_kept_columns(config.table, config, is_live=True)


def clear_unfinished_messages(run: Tables, segments: int) -> None:
    for name, schema in (("messages", MESSAGES), ("sightings", SIGHTINGS), ("arm_sums", ARM_SUMS)):
        run.check_ours(name, schema)
        run.discard_from(name, segments)


def check_finished_batches_are_learnt(backend: Backend, run: Tables) -> None:
    """A micro-batch is stored only once all before it are learnt, so no crash can leave `progress` short of those."""
    finished = Checkpoint(backend.files, run.root).last_finished()
    if finished < 0:
        return
    unlearnt = run.segments(run.count("progress"))
    if run.has_receipt("segments"):  # The first release learnt each one before it was finished.
        unlearnt = unlearnt[1:]
    if any(marker.name == _batch_name(finished) for marker in unlearnt):
        raise restored_error(run.root, CHECKPOINT, "progress")


def _batch_name(number: int) -> str:
    return f"batch {number}"


def _watchers(backend: LiveBackend, checkpoint: Checkpoint, live: LiveSettings, history: LogHistory) -> list[Watcher]:
    watchers: list[Watcher] = []
    for number, source in enumerate(live.streams):
        is_reward = number > 0
        if source.kafka:
            watchers.append(KafkaWatcher(backend, checkpoint, source, is_reward))
        elif source.delta:
            watchers.append(DeltaWatcher(backend, checkpoint, source, is_reward))
        else:
            watchers.append(FolderWatcher(backend, checkpoint, source, is_reward, history))
    return watchers


def _settings(config: Config, table: TableSettings, live: LiveSettings) -> dict[str, Any]:
    """What is fixed for the life of a live run."""
    return {
        "format": "live",
        "clusters": config.clusters,
        "live": {
            "impressions": _source_name(live.impressions),
            "rewards": _source_name(live.rewards) if live.rewards else None,
            "wait_seconds": live.wait_seconds,
            "event_id": live.event_id,
        },
        "table": table.model_dump(mode="json", exclude={"items"}),
    }


def _source_name(source: SourceSettings) -> str:
    """Kafka's servers are left out, since they may move."""
    return f"topic {source.topic}" if source.kafka else normalise(source.delta or source.folder or "")
