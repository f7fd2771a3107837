"""What may be wrong with a fixed policy's choice on one event, and how a run's markers record it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from banditlib.core.notices import Code, Notice

EXAMPLES = 10  # Rows that are named, for each policy and flaw.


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
