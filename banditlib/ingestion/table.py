"""Ingesting a user's own log: survey the sources, then sort each segment's rows by range across tasks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.config import Config
from banditlib.core.carrying import Revision
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.core.events import Items
from banditlib.core.markers import Facts, SegmentMarker, StoredFile
from banditlib.core.notices import Notice
from banditlib.core.tasks import Output
from banditlib.core.times import as_microseconds
from banditlib.engines.base import Engine
from banditlib.engines.outcome import Outcome
from banditlib.engines.reading import FRAME, Regroup, RowReading
from banditlib.formats.table.columns import fold, log_columns
from banditlib.formats.table.encoding import (
    check_named_features,
    every_item,
    feature_columns_in,
    fit_encoding,
    with_categories,
)
from banditlib.formats.table.files import Read
from banditlib.formats.table.growth import wanted_rows
from banditlib.formats.table.offers import entries_of, offers_in
from banditlib.formats.table.order import Survey, first_rows, group_by_time, start_of_log
from banditlib.formats.table.revising import Sample, revise, with_items
from banditlib.formats.table.settings import TableSettings
from banditlib.formats.table.spelling import Evidence
from banditlib.ingestion import table_tasks as tasks
from banditlib.ingestion.base import Format, Parsing
from banditlib.ingestion.item_table import ItemTable
from banditlib.ingestion.log import LogWriter
from banditlib.ingestion.needs import check_widths, named_encoding
from banditlib.ingestion.summary import Summary
from banditlib.ingestion.surveyor import SourceStudy, Surveyor, prepared
from banditlib.ingestion.table_sources import find_tables, is_brief
from banditlib.learning.restating import open_sides
from banditlib.store.listing import Source
from banditlib.store.log import read_items, read_only_pool
from banditlib.store.paths import is_local


class TableFormat(Format):
    def __init__(
        self,
        engine: Engine,
        config: Config,
        log: LogWriter,
        settings: TableSettings,
        frames: Sequence[Any],
        items: ItemTable,
    ) -> None:
        """`frames` are DataFrames to read besides the paths."""
        super().__init__(engine, config)
        self._log = log
        self._settings = settings
        self._items = items
        self._wanted = log_columns(settings)
        self._frames = list(dict.fromkeys(engine.hold(frame, self._wanted) for frame in frames))
        self._surveyor = Surveyor(engine, settings, log)
        self._new: dict[Source, SourceStudy] = {}

    def sources(self, patterns: Sequence[str]) -> list[Source]:
        """The items table may lie in the same folder as the log."""
        item_paths = {source.path for source in self._items.sources()}
        return find_tables(self.engine.files, patterns, item_paths) + self._frames

    def segments(self, sources: list[Source]) -> list[list[Source]]:
        self._new = self._surveyor.study(sources, len(self._log.segments))
        surveys = {source: study.survey for source, study in self._new.items()}
        # A source without a good row has no place in time, so it must fail before any other is stored.
        for source, found in surveys.items():
            if not found.rows and found.has_rejects and not self._new[source].taken:
                return [[source]]
        groups = group_by_time({source: found for source, found in surveys.items() if found.rows})
        if any(study.count("across sources") for study in self._new.values()):
            groups = [[source for source in sources if surveys[source].rows]]  # A segment must hold its own rewards.
        if self._settings.keep:
            kinds = [typed for one in self._new.values() for typed in one.evidence.kinds]
            self._log.profiler.kinds = dict(sorted(kinds))
        return groups if groups or self._log.tables.exists("segments") else [sources]

    def same_events(self, summary: Summary, stored: SegmentMarker) -> bool:
        """A checksum covers item features, which are not the input's own and may have changed since."""
        if summary.checksum == stored.checksum:
            return True
        rows, row_segments = read_items(self._log.tables, len(self._log.segments) - 1)

        def features_in(is_chosen: np.ndarray) -> dict[str, np.ndarray]:
            return Items(rows.ids.filter(is_chosen), rows.features[is_chosen]).by_id()

        then = features_in(row_segments <= stored.segment)
        mentioned = {item_id: then.get(item_id, features) for item_id, features in summary.items.items()}
        return summary.checksum_with(mentioned | features_in(row_segments == stored.segment)) == stored.checksum

    def possible_original(self, source: Source) -> SegmentMarker | None:
        found = self._new[source].survey
        if found.with_ids == found.rows and found.has_duplicates:  # The ids have already told.
            return None
        for marker in self._log.segments:
            if marker.first_time and marker.last_time and marker.events <= found.rows:
                span = as_microseconds(marker.first_time), as_microseconds(marker.last_time)
                if span == (found.first_time, found.last_time) and not self._has_other_ids(found, marker):
                    return marker
        return None

    def leave_out(self, source: Source, original: SegmentMarker) -> None:
        study = self._new[source]
        study.copies = dict.fromkeys(study.key_sums, original.name)

    def notices(self, sources: list[Source]) -> Iterable[Notice]:
        yield from self._surveyor.notices([self._new[source] for source in sources])
        yield from self._items.take_notices()

    def warn_of_waiting_changes(self) -> None:
        if self._log.segments and self._log.encoding:
            self._items.warn_of_waiting_changes(self._log, self._log.encoding)

    def revise(self, sources: list[Source]) -> None:
        old, settings, sides = self._log.encoding, self._settings, open_sides(self.config)
        assert old is not None
        if old.dialect is not None:
            return
        encoding = named_encoding(old, self.config, settings)
        named = set(map(fold, (*settings.user_features, *settings.candidate_features)))
        for feature in (*old.user_columns, *old.candidate_columns):
            if fold(feature.name) not in named:
                raise BanditError(f"start_from: that run has the feature '{feature.name}', so [table] must name it too")
        start, evidence, _ = self._start(sources)
        catalogue = self._items.catalogue(bool(old.whole_ids))
        check_named_features(settings, catalogue)
        revision = Revision(old, old, np.zeros((0, old.user_features), np.float32))
        if start:
            sample = Sample(len(start), feature_columns_in(start), entries_of(offers_in(start)))
            settings = with_categories(settings, evidence.categories)
            revision = revise(encoding, sample, settings, encoding.refit_after or 0, sides) or revision
        new = with_items(revision.new, catalogue, settings) if catalogue and "item" in sides else revision.new
        new = new.model_copy(update={"refit_after": None})  # A replay does not fit it again.
        if new != old:
            check_widths(self.config, new)
            if not self._log.count:
                first = Summary(0, "start_from", Outcome([]))
                self._log.commit(Outcome([]), [self._log.mark(first, first.label, old, [])])
            self._log.revise(revision._replace(new=new), self._items.encoded(new))

    def _start(self, sources: list[Source]) -> tuple[pa.Table | None, Evidence, Survey]:
        """Their first rows, and what is known of all."""
        studies = {source: self._new[source] for source in sources}
        evidence = Evidence()
        for study in studies.values():
            evidence.add(study.evidence)
        evidence.refuse_absent_features()
        total = Survey.total(study.survey for study in studies.values())
        return self._first_rows(studies, total) if total.rows else None, evidence, total

    def fit(self, sources: list[Source]) -> Encoding:
        start, evidence, total = self._start(sources)
        catalogue = self._items.catalogue()
        if start and catalogue and not pc.any(pc.is_in(start["item_id"], catalogue.ids)).as_py():
            raise BanditError(
                f"{catalogue.name} lists none of the items that the log starts with: "
                f"it has ids such as '{catalogue.ids[0]}', and the log such as '{start['item_id'][0]}'"
            )
        encoding = fit_encoding(
            start, catalogue, self._settings, self.config.clusters, total.list_lengths, evidence.categories
        )
        habits = self._surveyor.habits(list(self._new.values()))
        shown = {"day_first": habits.day_first, "decimal_comma": habits.decimal_comma or None}
        return encoding.model_copy(update={"has_candidates": total.entries > 0} | shown)

    def parsing(self, segments: Mapping[int, list[Source]], encoding: Encoding) -> Parsing:
        if encoding.dialect is not None:
            raise BanditError("start_from: that run learnt from Yahoo's format, so it cannot go on with a table")
        totals = {}
        plans = []
        readings = []
        groups = 0
        for segment, sources in sorted(segments.items()):
            studies = self._studies(segment, sources)
            _check_candidates(studies, encoding)
            totals[segment] = total = Survey.total(study.survey for study in studies.values())
            ranges = tasks.Ranges(segment, groups, total.splits(encoding.user_features, encoding.candidate_features))
            plans.append(ranges)
            groups = ranges.groups.stop
            for source, study in studies.items():
                if total.rows:
                    task = partial(tasks.deal_rows, ranges, self._settings, encoding, study.totals())
                else:
                    task = partial(tasks.rejects_only, segment, self._settings, self.config.max_reject_share)
                readings.append(self._reading(source, study, task))

        listed = self._items.encoded(encoding)
        if not any(marker.events for marker in self._log.segments):
            self._items.review(encoding)
        described = self._log.with_dropped(listed) if listed else None
        pools = self._default_pools(totals, listed)
        sorter = tasks.RangeSorter(plans, encoding, self._settings, described, pools, self._surveyor.finds_resent)
        return Parsing(readings, Regroup(groups, sorter), listed)

    def why_older(self, name: str, facts: Facts, previous: SegmentMarker) -> str | None:
        start, end = facts.first_time, previous.last_time
        assert start and end
        if start < end and not self._settings.timestamp:
            return "without times, the rows of each file count from 1"
        if start < end:
            return f"it starts at {start:%F %T}, and that ends at {end:%F %T}"
        # Two queries of one table may both hold the rows at their boundary.
        if start == end and name.startswith(f"{FRAME} ") and not self._knows_by_ids(name, previous):
            return f"a DataFrame must start after the log's end, {end:%F %T}"
        return None

    def _has_keys(self, stored: SegmentMarker) -> bool:
        return self._log.tables.count("event_keys", stored.segment, stored.segment) > 0

    def _has_other_ids(self, found: Survey, stored: SegmentMarker) -> bool:
        return bool(found.with_ids) and not found.has_duplicates and self._has_keys(stored)

    def _knows_by_ids(self, name: str, stored: SegmentMarker) -> bool:
        """Whether any row that both have was found to be a duplicate."""
        frames = [study.survey for source, study in self._new.items() if name.startswith(source.name)]
        return all(found.with_ids == found.rows for found in frames) and self._has_keys(stored)

    def _studies(self, segment: int, sources: Sequence[Source]) -> dict[Source, SourceStudy]:
        """Sources that are compared with a stored segment are read by the rules that stored it."""
        if segment >= len(self._log.segments):
            return {source: self._new[source] for source in sources}
        return self._surveyor.study(sources, segment)

    def _reading(self, source: Source, study: SourceStudy, task: Callable[[Read], Iterator[Output]]) -> RowReading:
        prepare = partial(prepared, self._settings, study.spelling, study.left_out())
        if study.taken:
            new_rows = partial(wanted_rows, settings=self._settings, taken=study.taken, old_files=study.old_files)
            task = partial(_run_prepared, task, new_rows)
        run = partial(_run_prepared, task, prepare)
        return RowReading(source, self._wanted, self._settings, run, skipped=study.old_files)

    def stored_form(self, source: Source) -> StoredFile:
        return self._new[source].stored_form(source)

    def may_grow(self, source: Source) -> bool:
        return source.is_folder and bool(self._settings.timestamp)

    def _first_rows(self, studies: Mapping[Source, SourceStudy], total: Survey) -> pa.Table | None:
        end = total.end_of_start()
        readings = []
        for source, study in studies.items():
            may_stop_early = study.survey.ascending and is_local(source.path) and not source.is_folder
            choose = partial(first_rows, settings=self._settings, end=end, ascending=may_stop_early)
            readings.append(self._reading(source, study, partial(tasks.fetch_rows, choose)))
        parts = self.engine.peek(readings, is_brief(studies)).results(tasks.SomeRows)
        return start_of_log([part.rows for part in parts], total.rows_to_fit)

    def _default_pools(self, totals: Mapping[int, Survey], listed: Items | None) -> dict[int, pa.Array]:
        """By segment, the pool of a row without candidates: the items table's items, or else all that were seen yet."""
        pools = {}
        seen: set[str] = set()
        for segment, total in sorted(totals.items()):
            if not total.shown:
                continue
            if listed is None:
                stored, _ = read_items(self._log.tables, segment - 1)
                seen.update(stored.ids.to_pylist(), total.shown)
                pools[segment] = every_item(seen, None)
            elif segment < len(self._log.segments) and not total.entries:
                # A stored segment is being verified, and the table may have gained or lost items since.
                stored_pool = read_only_pool(self._log.tables, segment)
                pools[segment] = every_item({*stored_pool.to_pylist(), *total.shown}, None)
            else:
                pools[segment] = every_item(total.shown, listed)
        return pools


def _run_prepared(
    task: Callable[[Read], Iterator[Output]], prepare: Callable[[Read], Read], read: Read
) -> Iterator[Output]:
    return task(prepare(read))


def _check_candidates(studies: Mapping[Source, SourceStudy], encoding: Encoding) -> None:
    for source, study in studies.items():
        found = study.survey
        lacks_them = bool(found.shown) and encoding.has_candidates is True
        has_them_unexpectedly = found.entries > 0 and encoding.has_candidates is False
        if lacks_them or has_them_unexpectedly:
            raise BanditError(f"{source.path}: either all of a log has a column of candidates, or none of it")
