"""A log that grows by one segment for each micro-batch of messages."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from banditlib.backends.live import Clock, Earning, Join, KeptMessages, LiveBackend, LiveFile, MicroBatch
from banditlib.backends.outcome import Outcome
from banditlib.config import Config
from banditlib.core.errors import BanditError
from banditlib.core.events import MICROSECONDS
from banditlib.core.extras import OUTCOME
from banditlib.core.live_settings import LiveSettings, SourceSettings
from banditlib.core.markers import Notice, SegmentMarker
from banditlib.jobs.ingestion.log import LogWriter
from banditlib.jobs.ingestion.summary import Summary
from banditlib.jobs.keeping import with_kept_columns
from banditlib.jobs.live.checkpoint import CHECKPOINT, Checkpoint
from banditlib.jobs.live.delta_watcher import DeltaWatcher
from banditlib.jobs.live.folder_watcher import FolderWatcher
from banditlib.jobs.live.items_table import LiveItems
from banditlib.jobs.live.kafka_watcher import LOST_OFFSETS, RESET_OFFSETS, KafkaWatcher
from banditlib.jobs.live.lanes import Lane
from banditlib.jobs.live.parsing import parse_payloads, survey_payloads
from banditlib.jobs.live.position import Position
from banditlib.jobs.live.tasks import EventMaker
from banditlib.jobs.live.watcher import Review, Watcher
from banditlib.jobs.widths import check_widths
from banditlib.readers.messages import MessageParser, extra_keys, table_encoding
from banditlib.readers.table.settings import TableSettings
from banditlib.store.paths import normalise
from banditlib.store.schemas import MESSAGES
from banditlib.store.tables import Tables, restored_error

UNREADABLE_ITEMS = "the items table was changed and could not be read, so the one before it was used"
_FUTURE_SECONDS = 300  # How far a producer's clock may run ahead of the driver's, at most.
_NAMED_LOSSES = 10

logger = logging.getLogger(__name__)


class LostMessagesError(BanditError):
    """The log has recorded the loss, in a segment that is not learnt yet."""


class LiveLog:
    def __init__(self, backend: LiveBackend, run: Tables, config: Config, live: LiveSettings) -> None:
        """Check the log against its checkpoint, and clear away any unfinished commit."""
        self._run = run
        self._config = config
        self._live = live
        self._table = live_table(config, live)
        self._warned: set[str] = set()

        markers = run.segments()
        if markers and markers[-1].stream is None:
            raise BanditError(f"{run.root} holds a replay; give `learn` a new --out, with start_from to begin there")
        self._position = Position.of(markers)
        checkpoint = Checkpoint(backend.files, run.root)
        self._position.check_checkpoint(checkpoint, run.root)
        self._check_messages()
        self._log = LogWriter(backend, run, _settings(config, self._table, live), config, inherits_items=True)
        run.check_ours("messages", MESSAGES)
        run.discard_from("messages", len(markers))

        self._items = LiveItems(backend, config, self._log)
        self._encoding = self._log.encoding or self._items.fit_encoding()
        check_widths(config, self._encoding)
        self._watchers = _watchers(backend, checkpoint, live, markers)

    def begin(self) -> None:
        """Commit an empty first segment, so that a service can load a model before there is any traffic."""
        if self._log.segments:
            return
        self._items.read(self._encoding)
        self._commit("start", Outcome([]), Review(self._position))

    def add(self, batch: MicroBatch) -> SegmentMarker:
        """Store a micro-batch unless it is stored already, and return its marker."""
        before = self._position
        if before.query not in (None, batch.query):
            raise BanditError(f"the checkpoint of {self._run.root} is another run's. {before.advice(self._run.root)}")
        if batch.number <= before.batch:
            return self._log.segments[-1]

        self._items.read(self._encoding)
        segment = len(self._log.segments)
        two_streams = self._live.rewards is not None
        parser = self._parser()
        review = Review(before)
        with batch.parse(partial(parse_payloads, parser), self._files_of(batch, review)) as parsed:
            lanes = [Lane.from_json(note) for note in parsed.lanes()]
            self._review(batch, lanes, parser, review)
            after = review.position
            clock = Clock(before.clock, after.clock, round(self._live.wait_seconds * MICROSECONDS))
            maker = EventMaker(segment, table_encoding(self._encoding), self._items.listed, self._table)
            accepted = sum(lane.accepted for lane in lanes)
            in_order = not self._live.impressions.kafka  # A partition has an order of its own, and files have none.
            any_stored = before.messages > 0
            join = Join(
                self._run,
                segment,
                clock,
                two_streams,
                self._earning(),
                in_order,
                accepted,
                any_stored,
                review.copies,
                maker,
            )
            with parsed.join(join) as outcome:
                self._commit(_batch_name(batch.number), outcome, review)

        if self._position.messages and len(self._log.segments) % self._config.upkeep_commits == 0:
            self._run.discard_messages(clock.forgotten, self._position.messages_segment)
        return self._log.segments[-1]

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

    def _earning(self) -> Earning:
        first = len(table_encoding(self._encoding).user_columns)
        places = [place for place, key in enumerate(extra_keys(self._table), first) if key.startswith(OUTCOME)]
        return Earning(self._table.combine_rewards, tuple(places))

    def _event_id_column(self) -> str:
        """Either section may name it. Two streams cannot do without it."""
        in_table = self._config.table.event_id
        is_default = self._live.event_id == LiveSettings.model_fields["event_id"].default
        if is_default and (in_table or (in_table == "" and self._live.rewards is None)):
            return in_table
        return self._live.event_id

    def _commit(self, name: str, outcome: Outcome, review: Review) -> None:
        position = review.position
        summary = Summary(len(self._log.segments), name, outcome)
        summary.raise_refusal()
        # Only the items table changes the features of a stored item, so of those found only the new ones matter.
        listed = self._items.unsaved
        found = summary.items | (listed.by_id() if listed else {})
        summary.items = {item_id: row for item_id, row in found.items() if item_id not in self._log.items}
        if self._items.fault:
            summary.notice(Notice(UNREADABLE_ITEMS, self._items.fault))
        for notice in review.notices:
            summary.notice(notice)

        messages = {}
        kept = sum(result.count for result in outcome.results(KeptMessages))
        if kept:
            position = replace(position, messages_segment=summary.segment, messages=kept)
            messages["messages"] = outcome.rows("messages")
        marker = self._log.mark(summary, name, self._encoding, review.files, listed, position.to_json())
        self._log.commit(outcome, [marker], messages)
        self._position = position
        self._items.saved()
        self._warn_of(review.notices)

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


def check_finished_batches_are_learnt(backend: LiveBackend, run: Tables) -> None:
    """Spark finishes a micro-batch only once it is learnt, so no crash can leave `progress` short of one."""
    finished = Checkpoint(backend.files, run.root).last_finished()
    if finished < 0:
        return
    unlearnt = run.segments(run.count("progress"))
    if any(marker.name == _batch_name(finished) for marker in unlearnt):
        raise restored_error(run.root, CHECKPOINT, "progress")


def _batch_name(number: int) -> str:
    return f"batch {number}"


def _watchers(
    backend: LiveBackend, checkpoint: Checkpoint, live: LiveSettings, markers: Sequence[SegmentMarker]
) -> list[Watcher]:
    watchers: list[Watcher] = []
    for number, source in enumerate(live.streams):
        is_reward = number > 0
        if source.kafka:
            watchers.append(KafkaWatcher(backend, checkpoint, source, is_reward))
        elif source.delta:
            watchers.append(DeltaWatcher(backend, checkpoint, source, is_reward))
        else:
            watchers.append(FolderWatcher(backend, checkpoint, source, is_reward, markers))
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
