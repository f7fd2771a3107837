"""What ingestion needs from an input format, and the simplest one: Yahoo's, with a task and a segment for each file."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from banditlib.config import Config
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.core.events import Items
from banditlib.core.markers import Facts, SegmentMarker, StoredFile
from banditlib.core.notices import Notice
from banditlib.core.tasks import Output, TaskResult
from banditlib.engines.base import Engine
from banditlib.engines.reading import ByteReading, Reading, Regroup
from banditlib.formats.lines import Opener
from banditlib.formats.yahoo.reader import fit_encoding, read_clustered
from banditlib.ingestion.parts import to_outputs
from banditlib.ingestion.summary import Summary
from banditlib.store.listing import Source


class Parsing(NamedTuple):
    """The tasks that parse some segments. In the end they yield what `to_outputs` makes of each."""

    readings: Sequence[Reading]
    regroup: Regroup | None = None
    listed: Items | None = None  # The items table that the tasks were given.


class Format(ABC):
    def __init__(self, engine: Engine, config: Config) -> None:
        self.engine = engine
        self.config = config

    def sources(self, patterns: Sequence[str]) -> list[Source]:
        """What the normalised paths and globs hold now."""
        files = self.engine.files
        return files.files_in(files.all_matches(patterns))

    def segments(self, sources: list[Source]) -> list[list[Source]]:
        """Group new sources into segments, in the order in which they are to be learnt."""
        return [[source] for source in sources]

    def stored_form(self, source: Source) -> StoredFile:
        return StoredFile(source.name, source.size, source.modified)

    def may_grow(self, source: Source) -> bool:
        """Whether a stored source that has changed may hold new events."""
        return False

    def same_events(self, summary: Summary, stored: SegmentMarker) -> bool:
        return summary.checksum == stored.checksum

    def possible_original(self, source: Source) -> SegmentMarker | None:
        """The stored segment that a new source may be a copy of, if the format can leave a copy out."""
        return None

    def leave_out(self, source: Source, original: SegmentMarker) -> None:
        """Take all of a copy's rows for duplicates."""
        raise NotImplementedError

    def notices(self, sources: list[Source]) -> Iterable[Notice]:
        """What was found out about a new segment before it was parsed."""
        return ()

    def revise(self, sources: list[Source]) -> None:  # noqa: B027
        """Before the first events of a log that has its encoding from `start_from`. Only a table's can change."""

    def warn_of_waiting_changes(self) -> None:  # noqa: B027
        """Called when there is no new segment. Only a format with an items table has anything to say."""

    @abstractmethod
    def fit(self, sources: list[Source]) -> Encoding:
        """Fit the encoding on the start of the log's first segment."""

    @abstractmethod
    def parsing(self, segments: Mapping[int, list[Source]], encoding: Encoding) -> Parsing: ...

    @abstractmethod
    def why_older(self, name: str, facts: Facts, previous: SegmentMarker) -> str | None:
        """Why a segment cannot follow the previous one, if it cannot. Both have events."""


@dataclass(frozen=True)
class _Fitted(TaskResult):
    encoding: Encoding


class YahooFormat(Format):
    def fit(self, sources: list[Source]) -> Encoding:
        reading = ByteReading(sources[0], partial(_fit, sources[0].path, self.config.clusters))
        (fitted,) = self.engine.peek([reading], brief=True).results(_Fitted)
        return fitted.encoding

    def parsing(self, segments: Mapping[int, list[Source]], encoding: Encoding) -> Parsing:
        if encoding.dialect is None:
            raise BanditError("start_from: that run learnt from a table, so it cannot go on with Yahoo's format")
        readings = []
        for segment, (source,) in segments.items():
            task = partial(_parse, segment, source.path, encoding, self.config.max_reject_share)
            readings.append(ByteReading(source, task))
        return Parsing(readings)

    def why_older(self, name: str, facts: Facts, previous: SegmentMarker) -> str | None:
        assert facts.first_time and previous.first_time
        if facts.first_time < previous.first_time:
            return f"it starts at {facts.first_time:%F %T}, before {previous.first_time:%F %T}"
        return "files are ordered by name" if name < previous.name else None


def _fit(path: str, clusters: int, opener: Opener) -> Iterator[Output]:
    yield _Fitted(fit_encoding(path, opener, clusters))


def _parse(segment: int, path: str, encoding: Encoding, max_reject_share: float, opener: Opener) -> Iterator[Output]:
    return to_outputs(segment, read_clustered(path, opener, encoding), max_reject_share)
