"""What was odd about a segment's input, as runs store it: a code and data. `evaluation.findings` has the wording."""

import json
from collections import Counter
from collections.abc import Iterable
from enum import StrEnum, auto
from typing import Any, NamedTuple


class Code(StrEnum):
    """Runs store these names, and programs rely on them, so none may change."""

    AB_DECISIONS = auto()
    ABSENT_COLUMN = auto()
    ALIKE_CATEGORIES = auto()
    ANONYMOUS_VISITS = auto()
    CHANGED_FEATURES = auto()
    CLIPPED_REWARD = auto()
    COMBINED_REWARDS = auto()
    COMPACT_TIMES = auto()
    CONFLICTING_DUPLICATES = auto()
    COPIED_FILE = auto()
    DATE_ORDER = auto()
    DOMINANT_REWARDS = auto()
    DUPLICATES = auto()
    FIRST_FEATURES_KEPT = auto()
    FLAWED_CHOICES = auto()
    FLOAT_IDS = auto()
    IDENTICAL_ROWS = auto()
    IGNORED_INDEX = auto()
    IGNORED_REWARD = auto()
    LIMITED_REWARD = auto()
    LOST_OFFSETS = auto()
    MISSING_FEATURE = auto()
    MISSING_OUTCOME = auto()
    NOT_EVENT_IDS = auto()
    NUMBER_MARKS = auto()
    OLD_FILE = auto()
    ONE_USER = auto()
    OTHER_NOTICE = auto()
    PLACEHOLDER_USER = auto()
    RARE_CATEGORY = auto()
    REMOVED_FILE = auto()
    RESET_OFFSETS = auto()
    RETIRED_ITEMS = auto()
    REWARDS_AFTER_STORING = auto()
    REWRITTEN_FILE = auto()
    ROLLED_BACK = auto()
    ROUND_TIMES = auto()
    ROUNDED_EVENT_ID = auto()
    ROUNDED_PROPENSITY = auto()
    SKIPPED_LINES = auto()
    SOME_WITHOUT_IDS = auto()
    TOMBSTONES = auto()
    UNIFORM_ASSUMED = auto()
    UNKNOWN_ARM = auto()
    UNLISTED_ITEM = auto()
    UNLISTED_POOL = auto()
    UNREADABLE_ITEMS = auto()
    UNTIMED_REWARD = auto()
    UNUSED_POSITION = auto()


# So few rewards dominate a segment or a log if they make up this share of its total.
FEW_REWARDS, DOMINANT_SHARE = 10, 1 / 3


class Notice(NamedTuple):
    """Something odd in `events` events. The report has one finding for each `code`, which names its subjects."""

    code: str  # A later release may store others than `Code` has.
    subject: str = ""  # Such as a file, a column or an item.
    events: int = 0
    data: str = ""  # Any further facts, as a JSON object.

    @classmethod
    def of(cls, code: Code, subject: str = "", events: int = 0, **facts: Any) -> "Notice":
        return cls(code, subject, events, json.dumps(facts))

    @property
    def facts(self) -> dict[str, Any]:
        return dict(json.loads(self.data or "{}"))


def added_up(notices: Iterable[Notice]) -> list[Notice]:
    """One for all that differ only in their events, in order."""
    events: Counter[Notice] = Counter()
    for notice in notices:
        events[notice._replace(events=0)] += notice.events
    return [notice._replace(events=count) for notice, count in sorted(events.items())]
