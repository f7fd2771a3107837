"""What was odd about a segment's input, as runs store it: a code and data. `evaluation.findings` has the wording."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from enum import IntEnum, StrEnum, auto
from typing import Any, NamedTuple

EXAMPLES = 10  # Rows that are named, for each policy and flaw.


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
    ESTIMATED_PROPENSITIES = auto()
    FAR_FEATURE = auto()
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
    NEVER_SHOWN = auto()
    NEW_FEATURE = auto()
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
    REVISED_FEATURES = auto()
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
    UNUSED_FEATURE = auto()
    UNUSED_POSITION = auto()
    WRONG_PROPENSITIES = auto()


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


class Flaw(IntEnum):
    """Runs store these names."""

    NONE = 0
    MISSING = 1
    NOT_A_NUMBER = 2
    WRONG_LENGTH = 3
    NO_PROBABILITY = 4
    UNREADABLE_INPUT = 5
    OUTSIDE_POOL = 6
    ALL_EQUAL = 7  # The policy still chooses, at random.
    RULED_OUT = 8
    REPEATED = 9  # The choice still counts, since which rows make a page is a guess.

    @property
    def is_fault(self) -> bool:
        """Whether the policy's own value is unusable."""
        return self not in (Flaw.NONE, Flaw.OUTSIDE_POOL, Flaw.ALL_EQUAL, Flaw.REPEATED)


_MESSAGES = {
    Flaw.MISSING: "its value is missing or NaN",
    Flaw.NOT_A_NUMBER: "a score is NaN or not a number",
    Flaw.WRONG_LENGTH: "it has more or fewer scores than there are candidates",
    Flaw.NO_PROBABILITY: "its probability is not a number from 0 to 1",
    Flaw.UNREADABLE_INPUT: "a column of numbers that its model is given (see table.keep) has something else",
    Flaw.OUTSIDE_POOL: "its choice is not among the candidates",
    Flaw.ALL_EQUAL: "it gives all candidates the same score",
    Flaw.RULED_OUT: "it has no candidate left that scores above -inf",
    Flaw.REPEATED: "it chooses an item that it has put in another slot of the page",
}


class Flawed(NamedTuple):
    """The events on which one policy has one flaw."""

    policy: str
    flaw: Flaw
    events: int
    examples: list[str]  # Such as "line 7 of clicks.csv".

    def as_notice(self) -> Notice:
        return Notice.of(Code.FLAWED_CHOICES, self.policy, self.events, flaw=self.flaw.name, examples=self.examples)

    def __str__(self) -> str:
        more = " and others" if self.events > len(self.examples) else ""
        times = "once" if self.events == 1 else f"{self.events:,} times"
        return f"{_MESSAGES[self.flaw]} ({times}: {', '.join(self.examples)}{more})"


def flawed_in(notices: Iterable[Notice]) -> list[Flawed]:
    """Added up over these notices, which are in order."""
    events: Counter[tuple[str, Flaw]] = Counter()
    examples: dict[tuple[str, Flaw], list[str]] = defaultdict(list)
    for notice in notices:
        if notice.code == Code.FLAWED_CHOICES:
            kind = notice.subject, Flaw[notice.facts["flaw"]]
            events[kind] += notice.events
            examples[kind] += notice.facts["examples"][: EXAMPLES - len(examples[kind])]
    return [Flawed(*kind, count, examples[kind]) for kind, count in sorted(events.items())]
