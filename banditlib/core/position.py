"""How far a live log has read its sources. Each of its markers records this, and nothing else does."""

from pydantic import Field

from banditlib.core.settings import Stored

_BEFORE_ALL = -(2**55)  # Microseconds: about the year 828, which Spark can still take as a time.


class SourcePosition(Stored):
    """A folder needs none of this, since markers list the files that were read."""

    # By Kafka partition, such as `clicks/0`: the next offset, and that up to which its losses are recorded.
    offsets: dict[str, int] = Field(default_factory=dict)
    lost_until: dict[str, int] = Field(default_factory=dict)
    reset: tuple[str, ...] = ()  # The partitions that went back and stopped the job, until the user accepts that.
    # Of a Delta table: its id, the next version to read, and the names of any files of that which are read already.
    table: str | None = None
    version: int | None = None
    read_files: tuple[str, ...] = ()


class Position(Stored):
    batch: int = -1
    clock: int = _BEFORE_ALL
    newest_impression: int = _BEFORE_ALL
    messages_segment: int = -1  # The last segment that stored messages, and how many.
    messages: int = 0
    sources: tuple[SourcePosition, SourcePosition] = (SourcePosition(), SourcePosition())  # Impressions, and rewards.
    checkpoint: str | None = None  # The id of the query whose checkpoint has the rest, until `store.migrate` reads it.
