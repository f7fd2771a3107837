"""The rows of `segments` and `progress`. Each says that one segment is whole.

docs/reference/tables.md describes the fields.
"""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer

from banditlib.core.encoding import Encoding
from banditlib.core.profile import PROFILE, Profile

FORMAT_VERSION = 5  # The newest that this release reads, and that of every marker of a run.
# A log's marker has the lowest version that describes it, so that older releases refuse only what they would misread.
PLAIN_VERSION = 1
TABLE_VERSION = 2  # Segments of tables and messages, which may have anonymous visits and change items' features.
QUESTIONS_VERSION = 3  # Kept columns, positions, outcomes and rules for rewards.
UNDO_VERSION = 4  # Segments that roll back, or retire items.

# The messages of the notices that other steps act on.
NEW_FEATURES = "the items table changed an item's features, and the new ones were used from then on"
ANONYMOUS_VISITS = "visits without a user id were each taken as a new user's"
DOMINANT_REWARDS = "a few rewards outweigh all others, and so decide the estimates"
ROLLED_BACK = "the model was rolled back to an earlier segment, and the figures still include the events after it"
RETIRED_ITEMS = "items that had not been candidates for live.retire_hours were retired"
AB_DECISIONS = "decisions were part of an A/B test"
UNKNOWN_ARM = "a record's ab_test or arm could not be understood, so it was learnt but is in no A/B test"
UNLISTED_POOL = (
    "a decision among a whole catalogue was learnt, but cannot tell policies apart, "
    "since that catalogue had over 1,000 items or was not one of this run's latest"
)
DUPLICATES = "rows that repeat an earlier event were counted once"
COMBINED_REWARDS = "rows with a further reward for an event were combined with its first row"

STATE_BASE = "state_base"  # Its key among the `settings` of `progress`.

# The reasons of the rejects with which nothing is lost.
DUPLICATE_ROW = "the row repeats an event"
FURTHER_REWARD = "the row's reward was combined with its event's"
DUPLICATE_MESSAGE = "a duplicate of an earlier message"


def _from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


# These are stored as JSON text.
_StoredSettings = Annotated[dict[str, Any], BeforeValidator(_from_json), PlainSerializer(json.dumps, str)]
_StoredEncoding = Annotated[Encoding, BeforeValidator(_from_json), PlainSerializer(Encoding.to_json, str)]


class Notice(NamedTuple):
    """Something odd in `events` accepted events. The report has one warning for each `message`, naming its subjects."""

    message: str
    subject: str = ""
    events: int = 0


class StoredFile(NamedTuple):
    name: str
    size: int
    modified: int


class PairSums(NamedTuple):
    """Sums over the events that two policies both matched."""

    policy: str
    other: str
    weight2: float
    weight2_reward: float
    weight2_reward2: float


class SharedState(NamedTuple):
    policy: str
    state: bytes


class StateBase(NamedTuple):
    """What rollbacks and retirements have done to a run's state tables."""

    first_segment: int = -1  # Of the rows that count. A rollback writes all state anew.
    user_events: int = 0  # How many events the users had when it did.
    retired_in: int = -1  # The last segment that retired items,
    retired_updates: int = 0  # and the updates of all that have been.

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "StateBase":
        return cls(**settings.get(STATE_BASE, {}))


class Facts(BaseModel):
    """What a segment's own data says."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    events: int
    rejected: int
    logged_reward: float
    first_time: datetime | None  # These four are None without events.
    last_time: datetime | None
    min_propensity: float | None
    max_propensity: float | None
    checksum: int
    notices: list[Notice]


class Marker(Facts):
    """What both kinds of marker hold, so that a run can be reported without its log."""

    segment: int
    format_version: int = PLAIN_VERSION
    name: str
    encoding: _StoredEncoding | None = None  # In segment 0 only.

    @property
    def rollback_to(self) -> int | None:
        return next((int(notice.subject) for notice in self.notices if notice.message == ROLLED_BACK), None)

    @property
    def retires_items(self) -> bool:
        return any(notice.message == RETIRED_ITEMS for notice in self.notices)


class SegmentMarker(Marker):
    """The segment is stored in the log."""

    files: list[StoredFile]
    items: int
    settings: _StoredSettings | None = None  # In segment 0 only, but for any profile.
    stream: str | None = None  # How far `learn` had read its sources.

    @property
    def profile(self) -> Profile:
        return Profile(**(self.settings or {}).get(PROFILE, {}))

    @property
    def changes_items(self) -> bool:
        """Whether it gives other features to items that already had some."""
        return any(notice.message == NEW_FEATURES for notice in self.notices)


class ProgressMarker(Marker):
    """The segment is learnt. The fields from `shared_state` on are set in the last segment of each commit."""

    log: str | None
    settings: _StoredSettings
    pairs: list[PairSums]
    shared_state: list[SharedState] | None = None
    committed_at: datetime | None = None
    seconds: float | None = None
    events_per_second: float | None = None
    lag_seconds: float | None = None


class Totals(NamedTuple):
    """Of all segments so far."""

    events: int = 0
    rejected: int = 0
    logged_reward: float = 0.0

    def plus(self, markers: Sequence[Facts]) -> "Totals":
        return Totals(
            self.events + sum(marker.events for marker in markers),
            self.rejected + sum(marker.rejected for marker in markers),
            self.logged_reward + sum(marker.logged_reward for marker in markers),
        )

    @property
    def ctr(self) -> float | None:
        return self.logged_reward / self.events if self.events else None

    def __str__(self) -> str:
        counts = f"{self.events:,} events, {self.rejected:,} rejected"
        return counts if self.ctr is None else f"{counts}, logged CTR {self.ctr:.4f}"
