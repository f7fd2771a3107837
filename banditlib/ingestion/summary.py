"""The driver's view of a parsed segment, and the checks that it must pass before it is stored."""

import math
import zlib
from collections import Counter
from collections.abc import Mapping

import numpy as np

from banditlib.core.errors import BanditError
from banditlib.core.markers import FURTHER_REWARD, NEVER_SHOWN, Facts
from banditlib.core.notices import Code, Notice, added_up
from banditlib.core.times import as_time
from banditlib.engines.outcome import Outcome
from banditlib.formats.checksum import MODULUS
from banditlib.formats.table.rewards import dominant_rewards
from banditlib.formats.table.strays import FAR_FUTURE, FAR_PAST
from banditlib.ingestion.parts import (
    Amended,
    CheckedEvents,
    Chunk,
    DuplicateTally,
    FoundItems,
    Noticed,
    Refusal,
    RejectTally,
    SegmentResult,
    SizedRewards,
    Tallied,
)


class Summary:
    def __init__(self, segment: int, label: str, outcome: Outcome) -> None:
        """`label` names the segment in messages."""
        self.segment = segment
        self.label = label
        own = Outcome([result for result in outcome.results(SegmentResult) if result.segment == segment])
        self.chunks = own.results(Chunk)
        self._amended = own.results(Amended)
        self.late_rewards = sum(late.events for late in self._amended)
        self.tallied = sorted(own.results(Tallied), key=lambda chunk: chunk.start)
        self._tallies = own.results(RejectTally)
        self._checked = sum(one.events for one in own.results(CheckedEvents))
        self._refusals = own.results(Refusal)
        self.events = sum(chunk.events for chunk in self.chunks)
        self._bad = sum(tally.count for tally in self._tallies)
        self._duplicates = sum(tally.count for tally in own.results(DuplicateTally))
        self.rejected = self._bad + self._duplicates

        self.items: dict[str, np.ndarray] = {}
        for found in sorted(own.results(FoundItems), key=lambda found: found.after_events):
            for item_id, features in zip(found.items.ids.to_pylist(), found.items.features, strict=True):
                self.items.setdefault(item_id, features)

        self._notices: list[Notice] = []
        for noticed in own.results(Noticed):
            self.notice(noticed.notice)
        for tally in own.results(DuplicateTally):
            code = {FURTHER_REWARD: Code.COMBINED_REWARDS, NEVER_SHOWN: Code.NEVER_SHOWN}.get(
                tally.reason, Code.DUPLICATES
            )
            self.notice(Notice(code, tally.file.rpartition("/")[2], tally.count))
        for notice in dominant_rewards([sized.sizes for sized in own.results(SizedRewards)]):
            self.notice(notice)

    def notice(self, notice: Notice) -> None:
        self._notices.append(notice)

    @property
    def checksum(self) -> int:
        return self.checksum_with(self.items)

    def checksum_with(self, items: Mapping[str, np.ndarray]) -> int:
        of_events = sum(chunk.checksum for chunk in self.chunks) + sum(late.checksum for late in self._amended)
        of_items = sum(zlib.crc32(item_id.encode() + features.tobytes()) for item_id, features in items.items())
        return (of_events + of_items) % MODULUS

    def raise_refusal(self) -> None:
        if self._refusals:
            raise BanditError(self._refusals[0].message)

    def check(self, max_reject_share: float) -> None:
        self.raise_refusal()
        lines = self.events + self.rejected
        if not lines:
            raise BanditError(f"{self.label} holds no events")
        has_good_rows = self._bad < lines
        # Even a small file may have one time from a wrong clock.
        has_stray = any(tally.first.reason in (FAR_FUTURE, FAR_PAST) for tally in self._tallies)
        excused = 1 if has_stray and max_reject_share else 0
        if self._bad - excused > max_reject_share * lines or not has_good_rows:
            limit = f"over max_reject_share = {max_reject_share:g}" if has_good_rows else "which leaves no event"
            raise BanditError(
                f"{self.label}: {self._bad:,} of the {lines:,} lines read are bad, {limit}; "
                f"the commonest reason is that {self._commonest_reason()}"
            )

    def facts(self) -> Facts:
        chunks = self.chunks
        judged: list[Chunk | Amended] = [*chunks, *self._amended]
        return Facts(
            events=self.events,
            event_weight=math.fsum(chunk.event_weight or 0.0 for chunk in chunks) or None,
            rejected=self.rejected,
            late_rewards=self.late_rewards,
            logged_reward=math.fsum([chunk.logged_reward for chunk in chunks] + [late.rise for late in self._amended]),
            first_time=as_time(min(chunk.first_time for chunk in chunks)) if chunks else None,
            last_time=as_time(max(chunk.last_time for chunk in chunks)) if chunks else None,
            min_propensity=min((chunk.min_propensity for chunk in judged), default=None),
            max_propensity=max((chunk.max_propensity for chunk in judged), default=None),
            min_reward=min((chunk.min_reward for chunk in judged), default=None),
            checked=self._checked,
            checksum=self.checksum,
            notices=added_up(self._notices),
        )

    def _commonest_reason(self) -> str:
        counts: Counter[str] = Counter()
        for tally in self._tallies:
            counts[tally.first.reason] += tally.count
        reason = max(sorted(counts), key=counts.__getitem__)
        first = min(tally.first for tally in self._tallies if tally.first.reason == reason)
        detail = f": {first.detail!r}" if first.detail else ""
        return f"{reason} ({counts[reason]:,} times, first on line {first.line}{detail})"
