"""What ingestion needs from an input format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from banditlib.backends.base import Backend
from banditlib.backends.reading import Reading, Regroup
from banditlib.config import Config
from banditlib.core.encoding import Encoding
from banditlib.core.events import Items
from banditlib.core.markers import Facts, SegmentMarker
from banditlib.core.notices import Notice
from banditlib.jobs.ingestion.summary import Summary
from banditlib.store.listing import Source


class Parsing(NamedTuple):
    """The tasks that parse some segments. In the end they yield what `to_outputs` makes of each."""

    readings: Sequence[Reading]
    regroup: Regroup | None = None
    listed: Items | None = None  # The items table that the tasks were given.


class Format(ABC):
    def __init__(self, backend: Backend, config: Config) -> None:
        self.backend = backend
        self.config = config

    def sources(self, patterns: Sequence[str]) -> list[Source]:
        """What the normalised paths and globs hold now."""
        files = self.backend.files
        return files.files_in(files.all_matches(patterns))

    def segments(self, sources: list[Source]) -> list[list[Source]]:
        """Group new sources into segments, in the order in which they are to be learnt."""
        return [[source] for source in sources]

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
