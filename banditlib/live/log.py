"""A log that grows by one segment for each micro-batch of messages."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.config import Config
from banditlib.core.carrying import Revision
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.core.events import Items
from banditlib.core.live_settings import FRAME_SOURCE, FrameSettings, LiveSettings, SourceSettings
from banditlib.core.markers import BEFORE_ALL_TIME, LIVE_START, Position, RewardFlow, SegmentMarker
from banditlib.core.messages import FUTURE_SECONDS
from banditlib.core.notices import Code, Notice
from banditlib.core.times import MICROSECONDS
from banditlib.engines.live import Clock, Join, LiveEngine, LiveFile, MicroBatch, ParsedBatch
from banditlib.engines.outcome import Outcome
from banditlib.evaluation import findings
from banditlib.formats.messages.columns import Carried
from banditlib.formats.messages.parser import MessageParser, table_encoding
from banditlib.formats.table.settings import TableSettings
from banditlib.ingestion.log import LogWriter
from banditlib.ingestion.needs import check_widths, with_kept_columns
from banditlib.ingestion.summary import Summary
from banditlib.live.arrivals import RewardTally
from banditlib.live.event_making import EventMaker, Offered
from banditlib.live.features import LiveFeatures, to_store
from banditlib.live.folder_source import FolderSource
from banditlib.live.frame_source import FrameSource, check_columns
from banditlib.live.id_index import IdIndex, IndexFile
from banditlib.live.items import LiveItems, Met
from banditlib.live.joiner import Joiner, StoredMessages, Undone
from banditlib.live.kafka_source import KafkaSource
from banditlib.live.lanes import Lane, newest_of, read_lanes
from banditlib.live.message_rows import CHUNK_MESSAGES
from banditlib.live.parsing import parse_payloads, survey_payloads
from banditlib.live.retirement import Crowding, Retirement
from banditlib.live.served import Catalogues
from banditlib.live.settling import KeptMessages, settle
from banditlib.live.sources import DeltaSource, MessageSource, Review
from banditlib.live.waiting import Waiting, with_tallies
from banditlib.store.direct import DirectTables
from banditlib.store.history import LogHistory
from banditlib.store.log import SegmentItems
from banditlib.store.migrate.live import upgrade_messages, whole_position
from banditlib.store.paths import normalise
from banditlib.store.schemas import ARM_SUMS, MESSAGES, SIGHTINGS, TRAFFIC
from banditlib.store.tables import NewRows, Tables, restored_error
from banditlib.training.upkeep import Chores

_NAMED_LOSSES = 10
_MOST_WARNINGS = 1_000

logger = logging.getLogger(__name__)


class LostMessagesError(BanditError):
    """The log has recorded the loss, in a segment that is not learnt yet."""


class Added(NamedTuple):
    marker: SegmentMarker
    items: SegmentItems


class LiveLog:
    def __init__(
        self,
        engine: LiveEngine,
        run: Tables,
        config: Config,
        live: LiveSettings,
        chores: Chores,
        indexing: Chores,
        drains: bool,
        turn: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Check the log, and clear away any unfinished commit. The commits of a micro-batch wait for their `turn`."""
        self._turn = turn
        self._engine = engine
        self._run = run
        self._config = config
        self._live = live
        self._chores = chores
        self._table = live_table(config, live)
        self._waiting = Waiting(live)
        self._last_impression_at = time.monotonic()
        self._warned: set[str] = set()

        history = LogHistory(run)
        if history and history.last.stream is None:
            raise BanditError(f"{run.root} holds a replay; give `learn` a new --out, with start_from to begin there")
        self.position, self._unlisted = whole_position(engine.files, run, history, live.streams)
        self.totals = history.totals
        self._flow = (history.last.reward_flow if history else None) or self._waiting.first_flow()
        self._undone = [_undone(history, segments) for segments in history.undone()]
        self._check_messages()
        settings = _settings(config, self._table, live, run.root)
        self._log = LogWriter(engine, run, settings, config, inherits_items=True, history=history)
        clear_unfinished_messages(run, len(history))

        self._items = LiveItems(engine, config, self._log)
        self._features = LiveFeatures(config, self._table, self._log.encoding or self._items.fit_encoding(), history)
        check_widths(config, self._encoding)
        upgrade_messages(run, Carried.of(table_encoding(self._features.stored), self._table))
        self._sources = [self._source(number, history, drains) for number in range(len(live.streams))]
        self._retirement = Retirement(run, live.retire_hours, self.position.clock)
        self._crowding = Crowding(engine, self._log)
        self._catalogues = Catalogues(run, self._log.count, self._log.catalogue)
        self._index = None
        if isinstance(run, DirectTables):
            outcomes = self._table.outcomes if live.rewards else ()
            self._index = IdIndex(engine, run, indexing, outcomes, self.position.horizons.forgotten)

    @property
    def _encoding(self) -> Encoding:
        return self._features.encoding

    def _source(self, number: int, history: LogHistory, drains: bool) -> MessageSource:
        settings = self._live.streams[number]
        if isinstance(settings, FrameSettings):
            frame = FrameSource(self._engine, settings, number, self._run, self.position.sources[number])
            check_columns(settings, self._parser().table_columns(frame.is_reward), frame.name)
            return frame
        if not settings.folder:
            return (KafkaSource if settings.kafka else DeltaSource)(self._engine, settings, number)
        listed = pc.list_flatten(history.stored("files")).combine_chunks()
        if self._unlisted:
            names = set(listed.field("name").to_pylist())
            self._unlisted = [file for file in self._unlisted if file.name not in names]
        source = FolderSource(self._engine, settings, number, self._run, listed, self._survey, drains)
        source.remember(self._unlisted)
        return source

    def begin(self) -> None:
        """Commit an empty first segment, so that a service can load a model before there is any traffic."""
        if self._log.count:
            return
        self._items.read(self._encoding)
        self._commit(LIVE_START, Outcome([]), self._new_review(), self.position, self._flow)

    def add(self, batch: MicroBatch) -> Added | None:
        """Store a micro-batch, if it brings anything."""
        before, sources = self.position, self._sources
        news = [source.has_news(batch.plans.get(source.number), before.sources[source.number]) for source in sources]
        if not any(news):
            return None

        self._items.read(self._encoding)
        review = self._new_review()
        files = [file for source in sources for file in source.take(review)]
        with self._parsed(batch, files) as (parsed, lanes):
            self._review(batch, lanes, review)
            newest = newest_of(lanes, is_reward=False, earlier=before.newest_impression)
            if any(not lane.is_reward for lane in lanes):
                self._last_impression_at = time.monotonic()
            flow = self._flow and self._waiting.after_reading(self._flow, lanes)
            sample = self._revise(lanes)
            added = self._store(parsed, review, newest, flow, sum(lane.accepted for lane in lanes), sample)

        for source in sources:
            source.done()
        self._delete_service_files()
        return added

    def _delete_service_files(self) -> None:
        """A job with wrong settings accepts no impression, and then the files are needed for a second try."""
        if self.position.newest_impression > BEFORE_ALL_TIME:
            for source in self._sources:
                source.delete_service_files()

    @contextmanager
    def _parsed(self, batch: MicroBatch, files: Sequence[LiveFile]) -> Iterator[tuple[ParsedBatch, list[Lane]]]:
        while True:
            with self._engine.parse(partial(parse_payloads, self._parser()), batch, files, self._run) as parsed:
                lanes = read_lanes(parsed.lanes())
                if not self._features.discover(lanes):
                    yield parsed, lanes
                    return

    def _revise(self, lanes: Sequence[Lane]) -> bytes | None:
        """Commit a new encoding, if one is due before this micro-batch. Return the sample for its marker."""
        features = self._features
        sample = features.sample_of(lanes)
        revision = features.revision(sample, sum(lane.accepted for lane in lanes if not lane.is_reward))
        new = revision.new if revision else self._encoding
        has_items = self._items.unsaved is not None and "item" in features.sides
        if has_items and (with_items := self._items.revised(new)) != new:
            revision = revision or Revision(features.stored, new, np.zeros((0, new.user_features), np.float32))
            revision = revision._replace(new=with_items)
        if revision and self._fits(revision.new):
            listed = self._items.encode_again(revision.new) if revision.changes("item") else None
            with self._turn():
                self._log.revise(revision, listed, self._unlisted, stream=self.position, reward_flow=self._flow)
            self._unlisted = []
            features.begin_with(revision.new)
            sample = features.sample_of(lanes)
        return to_store(sample)

    def _fits(self, encoding: Encoding) -> bool:
        """Features that clients have brought may be too wide for a policy, and must not stop the job."""
        try:
            check_widths(self._config, encoding)
        except BanditError as error:
            if not self._live.new_features:
                raise
            self._warn(f"The model keeps its present features: {error}")
            return False
        return True

    def end_pause(self, drains: bool) -> Added | None:
        """Store what a pause in traffic settles, once it has lasted for a wait. A job that `drains` goes by age."""
        before, flow = self.position, self._flow
        if flow is None or flow.is_long_stalled or self._backlog_limit() is not None:
            return None
        pause = round((time.monotonic() - self._last_impression_at) * MICROSECONDS)
        age = time.time() * MICROSECONDS - before.newest_impression
        if (age if drains else pause) < self._waiting.wait(flow):
            return None
        # The decisions of an A/B test go on ripening, so the pause is recorded again whenever it has doubled.
        recorded = flow.heard_until - before.newest_impression
        ripens = not drains and recorded < min(pause / 2, flow.attribution) and self._run.exists("arm_sums")
        if not (before.horizons.learnt < before.newest_impression or flow.just_unmatched or ripens):
            return None
        heard_until = max(flow.heard_until, before.newest_impression + (0 if drains else pause))
        flow = flow.model_copy(update={"stall": 0, "heard_until": heard_until})
        with self._parsed(MicroBatch(), []) as (nothing, _):
            return self._store(nothing, self._new_review(), before.newest_impression, flow, None)

    def _store(
        self,
        parsed: ParsedBatch,
        review: Review,
        newest: int,
        flow: RewardFlow | None,
        new_messages: int | None,
        sample: bytes | None = None,
    ) -> Added:
        """The clock is the `newest` impression's time, unless a backlog or a stall holds it back.

        `new_messages` is None at a pause, which ends every wait.
        """
        before, backlog = self.position, self._backlog_limit()
        allowed = self._waiting.clock_limit(flow, newest) if flow else newest
        reached = max(allowed if backlog is None else min(allowed, backlog), before.clock)
        clock = self._waiting.clock(before, reached, 0 if new_messages is None else self._waiting.wait(flow))
        moved = {"batch": before.batch + 1, "clock": reached, "newest_impression": newest, "horizons": clock.now}
        after = before.model_copy(update=moved | {"sources": tuple(review.positions)})

        with self._run.lock_of("messages"), parsed.join(self._join(clock, review, new_messages or 0)) as outcome:
            if flow:
                heard_until = reached if backlog is not None else max(reached, flow.newest, flow.heard_until)
                flow = with_tallies(flow, outcome.results(RewardTally)).model_copy(update={"heard_until": heard_until})
            name = "pause" if new_messages is None else f"batch {after.batch}"
            with self._turn():
                added = self._commit(name, outcome, review, after, flow, sample)
            if self._index:
                self._index.add(outcome.results(IndexFile), clock.was.forgotten)
        if self._log.count % self._config.upkeep_commits == 0:
            self._chores.add("old messages", partial(self._forget, clock, self.position, self._log.count))
        return added

    def _backlog_limit(self) -> int | None:
        return min((source.clock_limit for source in self._sources if source.clock_limit is not None), default=None)

    def _new_review(self) -> Review:
        return Review(list(self.position.sources))

    def _survey(self, files: Sequence[LiveFile]) -> list[Lane]:
        with self._engine.parse(partial(survey_payloads, self._parser()), MicroBatch(), files, self._run) as parsed:
            return read_lanes(parsed.lanes())

    def _join(self, clock: Clock, review: Review, new_messages: int) -> Join:
        two_streams = self._live.rewards is not None
        in_order = not self._live.streams[0].kafka  # A partition has an order of its own, and files have none.
        stored = None
        if self._index and isinstance(self._run, DirectTables):
            stored = StoredMessages(self._index.view(), self._run.data_files("messages"))
        joiner = Joiner(self._log.count, clock, two_streams, in_order, self._table, review.copies, stored, self._undone)
        tasks = min(max(math.ceil(new_messages / CHUNK_MESSAGES), 1), self._engine.cores)
        maker = EventMaker(self._log.count, table_encoding(self._encoding), self._table, self._catalogues.by_digest)
        return Join(partial(settle, joiner), maker, tasks, clock, two_streams, new_messages, self.position.messages > 0)

    def _forget(self, clock: Clock, position: Position, segments: int) -> None:
        """The last messages stay, since a job that starts checks the table by them."""
        if position.messages:
            self._run.discard_until("messages", clock.was.forgotten, position.messages_segment)
        if self._retirement.period and self._run.exists("sightings"):
            self._run.discard_until("sightings", self._retirement.outdated(clock.after), segments)

    def look_around(self) -> None:
        """Between micro-batches: tell of what starts none. Notices get a segment without events."""
        self._items.warn_of_waiting_changes(self._encoding)
        self._delete_service_files()
        review = self._new_review()
        for source in self._sources:
            source.look_around(review)
        if review.notices:
            self._commit("notices", Outcome([]), review, self.position, self._flow)

    def _review(self, batch: MicroBatch, lanes: Sequence[Lane], review: Review) -> None:
        for source in self._sources:
            own = [lane for lane in lanes if lane.is_reward == source.is_reward]
            source.review(batch.plans.get(source.number), own, review)
        if review.refusals:
            raise self._recorded_loss(review)
        review.notices += [notice for lane in lanes for notice in lane.notices]

    def _recorded_loss(self, review: Review) -> LostMessagesError:
        """The batch itself is not stored, so it comes again when the job is next started."""
        losses = [notice for notice in review.notices if notice.code in (Code.LOST_OFFSETS, Code.RESET_OFFSETS)]
        if losses:
            sources = tuple(review.if_refused.get(number, one) for number, one in enumerate(self.position.sources))
            position = self.position.model_copy(update={"sources": sources})
            with self._turn():
                self._commit("notices", Outcome([]), Review([], losses), position, self._flow)
        causes = "; ".join(review.refusals[:_NAMED_LOSSES])
        more = "; and more" if len(review.refusals) > _NAMED_LOSSES else ""
        return LostMessagesError(
            f"{causes}{more}. The run's report records this. "
            f"To go on without those messages, set {' and '.join(sorted(review.fixes))}"
        )

    def _check_messages(self) -> None:
        promised, segment = self.position.messages, self.position.messages_segment
        if promised and self._run.count("messages", segment, segment) != promised:
            raise restored_error(self._run.root, "messages", "segments")

    def _parser(self) -> MessageParser:
        live = self._live
        lead_seconds = min(FUTURE_SECONDS, self._waiting.attribution / MICROSECONDS / 2)
        latest_time = round((time.time() + lead_seconds) * MICROSECONDS)
        encoding = table_encoding(self._encoding)
        joined, sampled = live.rewards is not None, self._features.sampled_rows()
        return MessageParser(self._table, self._event_id_column(), joined, encoding, latest_time, sampled)

    def _event_id_column(self) -> str:
        """Either section may name it. Two streams cannot do without it."""
        in_table = self._config.table.event_id
        is_default = self._live.event_id == LiveSettings.model_fields["event_id"].default
        if is_default and (in_table or (in_table == "" and self._live.rewards is None)):
            return in_table
        return self._live.event_id

    def _commit(
        self,
        name: str,
        outcome: Outcome,
        review: Review,
        position: Position,
        flow: RewardFlow | None,
        sample: bytes | None = None,
    ) -> Added:
        summary = Summary(self._log.count, name, outcome)
        summary.raise_refusal()
        met = self._items.meet(outcome.results(Offered), self._encoding, summary)
        if self._items.fault:
            summary.notice(Notice(Code.UNREADABLE_ITEMS, self._items.fault))
        for notice in [*review.notices, *self._items.take_notices(), *self._features.discovery.take_unsaved()]:
            summary.notice(notice)

        known, listed = self._log.items, self._items.unsaved
        retired = self._retiring(met, position, summary)
        changed = self._log.changed_by(listed) if listed else {}
        passed = {item_id: known[item_id] for item_id in met.passed - changed.keys()}
        before = {item_id: known[item_id] for item_id in (*met.features, *changed, *passed) if item_id in known}
        # Only the items table changes the features of a stored item, so of those found only the new ones matter.
        found = met.features | (listed.by_id() if listed else {})
        summary.items = {item_id: row for item_id, row in found.items() if item_id not in known}
        added = summary.items | changed | passed
        self._log.on_trial |= dict.fromkeys(met.on_trial)
        for item_id in met.passed:
            del self._log.on_trial[item_id]

        others: dict[str, NewRows] = {}
        if kept := sum(result.count for result in outcome.results(KeptMessages)):
            position = position.model_copy(update={"messages_segment": summary.segment, "messages": kept})
            others["messages"] = outcome.rows("messages")
        if len(sightings := self._retirement.take_unsaved()):
            others["sightings"] = sightings
        resets = dict.fromkeys(retired) | passed
        marker = self._log.mark(
            summary, name, self._features.stored, [*self._unlisted, *review.files], listed, position, resets
        ).model_copy(update={"reward_flow": flow, "sample": sample})
        if any(notice.code == Code.AB_DECISIONS for notice in marker.notices):
            others["arm_sums"] = outcome.rows("arm_sums")
        self._log.commit(outcome, [marker], others)
        self.position, self._flow, self._unlisted = position, flow, []
        self.totals = self.totals.plus([marker])
        self._items.saved()
        self._features.follow(marker.events, marker.notices, sample)
        self._features.discovery.follow(marker.notices)
        if marker.items:
            self._catalogues.follow(self._log.catalogue)
        self._warn_of(review.notices)
        width = self._encoding.item_features
        retired_ids = pa.array(sorted(retired), pa.string())
        return Added(marker, SegmentItems(Items.of(before, width), Items.of(added, width), retired_ids))

    def _retiring(self, met: Met, position: Position, summary: Summary) -> set[str]:
        known, listed = self._log.items, self._items.listed or {}
        clock = self.position.clock, position.clock
        retired = set(self._retirement.retiring(summary.segment, clock, met.features, known, listed))
        coming = sum(item_id not in known for item_id in met.features)
        retired |= self._crowding.retiring(coming - len(retired), met.features, listed)
        if retired:
            summary.notice(Notice(Code.RETIRED_ITEMS, "", len(retired)))
        return retired

    def _warn_of(self, notices: Sequence[Notice]) -> None:
        """What has no subject can recur in every micro-batch, so each notice is logged once. The report counts all."""
        for notice in notices:
            self._warn(": ".join(filter(None, (findings.opening(notice), findings.subject_of(notice)))))

    def _warn(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(text)
            logger.warning("%s", text)


def _undone(history: LogHistory, segments: range) -> Undone:
    positions = [marker.stream or Position() for marker in history.markers([segments.start - 1, segments.stop])]
    before, after = (position.horizons.learnt for position in positions)
    return Undone(segments, range(before + 1, after + 1))


def live_table(config: Config, live: LiveSettings) -> TableSettings:
    if not config.table.timestamp:
        raise BanditError('learn needs the time of each impression, so table.timestamp cannot be ""')
    if config.table.estimate_propensities:
        raise BanditError("table.estimate_propensities needs a whole log, and learn sees one micro-batch at a time")
    if config.table.weight:
        raise BanditError("table.weight is for a log that was sampled, and learn takes every decision")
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


def _settings(config: Config, table: TableSettings, live: LiveSettings, root: str) -> dict[str, Any]:
    """What is fixed for the life of a live run."""
    return {
        "format": "live",
        "clusters": config.clusters,
        "live": {
            "impressions": _source_name(live.streams[0], root),
            "rewards": _source_name(live.rewards, root) if live.rewards else None,
            "event_id": live.event_id,
        },
        "table": {key: value for key, value in table.as_compared().items() if key != "items"},
    }


def _source_name(source: SourceSettings, root: str) -> str:
    """Kafka's servers are left out, since they may move. So may a run with its own traffic."""
    if isinstance(source, FrameSettings):
        return FRAME_SOURCE + source.reads
    if source.kafka:
        return f"topic {source.topic}"
    path = normalise(source.delta or source.folder or "")
    return path.removeprefix(f"{root}/") if path.startswith(f"{root}/{TRAFFIC}/") else path
