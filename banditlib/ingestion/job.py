"""The ingest job: adding sources to a log, each once, in order, and only if it passes the checks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from banditlib.config import Config
from banditlib.core.console import Progress
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.core.events import Items
from banditlib.core.markers import SegmentMarker, StoredFile
from banditlib.engines.base import Engine
from banditlib.engines.outcome import Outcome
from banditlib.ingestion.base import Format
from banditlib.ingestion.inputs import Inputs
from banditlib.ingestion.log import LogWriter
from banditlib.ingestion.summary import Summary
from banditlib.store.listing import Source

_SEGMENTS_PER_CORE = 8  # In one commit.


def ingest(engine: Engine, given: Inputs, root: str, config: Config, show_progress: bool) -> list[SegmentMarker]:
    """Add what is new among the inputs to the log at `root`, and return all its markers."""
    given.require(engine.files)
    with engine.sole_writer(root) as tables:
        reader, log = given.open(engine, tables, config)
        Ingester(reader, log, show_progress).add(given.sources(reader))
        return log.segments


class _Parsed(NamedTuple):
    outcome: Outcome
    summaries: list[Summary]
    listed: Items | None


class Ingester:
    def __init__(
        self,
        reader: Format,
        log: LogWriter,
        show_progress: bool = False,
        check_encoding: Callable[[Encoding], None] = lambda encoding: None,
    ) -> None:
        """`check_encoding` may refuse the log as soon as its encoding is known, before anything is stored."""
        if log.encoding is not None:
            check_encoding(log.encoding)
        self._check_encoding = check_encoding
        self._reader = reader
        self._log = log
        self._show_progress = show_progress
        self._verified: set[Source] = set()

    def add(self, sources: Sequence[Source]) -> None:
        """Ingest the sources that are new. A faulty segment is an error, after those before it are stored."""
        self.verify(sources)
        new = self.new_among(sources)
        groups = self._reader.segments(new) if new else []
        if not groups:
            self._reader.warn_of_waiting_changes()
            return
        self._leave_out_copies(new)
        if self._log.encoding and not any(marker.events or marker.revises for marker in self._log.segments):
            self._reader.revise(groups[0])
        step = _SEGMENTS_PER_CORE * self._reader.engine.cores
        with Progress("Reading", _megabytes(groups), "MB", self._show_progress) as bar:
            for first in range(0, len(groups), step):
                in_commit = groups[first : first + step]
                on_share = partial(_show_share, bar, _megabytes(groups[:first]), _megabytes(in_commit))
                self._commit(in_commit, on_share)
                on_share(1.0)

    def new_among(self, sources: Sequence[Source]) -> list[Source]:
        stored = self._latest_forms()
        return [source for source in sources if source.name not in stored or self._has_grown(source, stored)]

    def _latest_forms(self) -> dict[str, StoredFile]:
        return {file.name: file for marker in self._log.segments for file in marker.files}

    def _has_grown(self, source: Source, stored: Mapping[str, StoredFile]) -> bool:
        return self._reader.may_grow(source) and not stored[source.name].matches(source.size, source.modified)

    def verify(self, sources: Sequence[Source]) -> None:
        """Refuse a stored file that has changed. One that was only copied or gunzipped still has the same events."""
        touched = self._touched_segments(sources)
        if not touched:
            return
        assert self._log.encoding is not None
        with self._parsed(touched, self._log.encoding, lambda share: None) as parsed:
            for summary in parsed.summaries:
                summary.raise_refusal()
                stored = self._log.segments[summary.segment]
                if not self._reader.same_events(summary, stored):
                    raise BanditError(
                        f"{summary.label} differs from the {stored.name} that "
                        f"{self._log.tables.root} already holds; restore it, or use another --out"
                    )
                self._verified.update(touched[summary.segment])

    def _leave_out_copies(self, sources: Sequence[Source]) -> None:
        for source in sources:
            original = self._reader.possible_original(source)
            if original is not None:
                assert self._log.encoding is not None
                with self._parsed({original.segment: [source]}, self._log.encoding, lambda share: None) as parsed:
                    if self._reader.same_events(parsed.summaries[0], original):
                        self._reader.leave_out(source, original)

    def _touched_segments(self, sources: Sequence[Source]) -> dict[int, list[Source]]:
        """The given sources of each stored segment in which a file's size or time has changed."""
        with_digest = {name for name, file in self._latest_forms().items() if file.checksum is not None}
        by_name = {one.name: one for one in sources if not (one.name in with_digest and self._reader.may_grow(one))}
        touched = {}
        for marker in self._log.segments:
            given = {by_name[file.name]: file for file in marker.files if file.name in by_name}
            changed = {source for source, file in given.items() if not file.matches(source.size, source.modified)}
            if changed - self._verified:
                touched[marker.segment] = list(given)
        return touched

    def _commit(self, groups: list[list[Source]], on_share: Callable[[float], None]) -> None:
        encoding = self._log.encoding or self._fit(groups[0])
        markers: list[SegmentMarker] = []
        with self._parsed(dict(enumerate(groups, len(self._log.segments))), encoding, on_share) as parsed:
            try:
                for sources, summary in zip(groups, parsed.summaries, strict=True):
                    name = _label([source.name for source in sources])
                    summary.check(self._reader.config.max_reject_share)
                    if summary.events:  # Duplicates alone leave none.
                        self._check_order(name, summary, [one for one in self._log.segments + markers if one.events])
                    for notice in self._reader.notices(sources):
                        summary.notice(notice)
                    files = list(map(self._reader.stored_form, sources))
                    listed = None if markers else parsed.listed  # The first segment takes all of its changes.
                    markers.append(self._log.mark(summary, name, encoding, files, listed))
            finally:
                if markers:
                    self._log.commit(parsed.outcome, markers)

    def _fit(self, sources: list[Source]) -> Encoding:
        encoding = self._reader.fit(sources)
        self._check_encoding(encoding)
        return encoding

    @contextmanager
    def _parsed(
        self, segments: Mapping[int, list[Source]], encoding: Encoding, on_share: Callable[[float], None]
    ) -> Iterator[_Parsed]:
        engine = self._reader.engine
        labels = {segment: _label([source.path for source in sources]) for segment, sources in segments.items()}
        readings, regroup, listed = self._reader.parsing(segments, encoding)
        with (
            engine.described(f"Reading {_label(list(labels.values()))}"),
            engine.read(readings, self._log.tables, regroup, on_share) as outcome,
        ):
            yield _Parsed(outcome, [Summary(segment, label, outcome) for segment, label in labels.items()], listed)

    def _check_order(self, name: str, summary: Summary, earlier: list[SegmentMarker]) -> None:
        facts = summary.facts()
        for other in earlier:
            same_span = (other.first_time, other.last_time) == (facts.first_time, facts.last_time)
            if same_span and self._reader.same_events(summary, other):
                raise BanditError(f"{summary.label} holds the same events as {other.name}, which is already in the log")
        cause = self._reader.why_older(name, facts, earlier[-1]) if earlier else None
        if cause:
            raise BanditError(
                f"{summary.label} is older than {earlier[-1].name}, which is already in the log ({cause}); "
                "give all files to a new --out, or leave this one out"
            )


def _label(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def _megabytes(groups: Sequence[Sequence[Source]]) -> float:
    return sum(source.size for group in groups for source in group) / 1e6


def _show_share(bar: Progress, before: float, size: float, share: float) -> None:
    bar.reach(before + share * size)
