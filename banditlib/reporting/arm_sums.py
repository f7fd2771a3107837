"""Reading the table `arm_sums`: how each arm's rewards have come, and each user's sums over ripe decisions.

A decision is ripe once its reward has had time to come, in whichever arm. Or else a slow arm would seem to lose.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
from pyarrow import acero

from banditlib.core.errors import BanditError
from banditlib.core.markers import RewardFlow
from banditlib.core.times import MICROSECONDS, as_time
from banditlib.store.schemas import ARM_SUMS
from banditlib.store.snapshot import Snapshot, open_table, reading

# Only short delays can be seen early in a test. A decision that is twice as old as most of them shows that they have
# tailed off.
_SHARE_COVERED, _SAFETY_FACTOR = 0.95, 2
_FEW_REWARDS, _ENOUGH_REWARDS = 5, 20
_STEPS_PER_OCTAVE = 8
_COUNTS = ("decisions", "rewards", "late", "lost")


class Limits(NamedTuple):
    least: float = -math.inf
    most: float = math.inf
    wild: float = math.inf  # A reward of this size or more counts as 0.

    @classmethod
    def of(cls, least: float | None, most: float | None) -> "Limits":
        limits = cls(-math.inf if least is None else least, math.inf if most is None else most)
        if not limits.least <= limits.most:
            raise BanditError(f"reward_min = {limits.least:g} must not be above reward_max = {limits.most:g}")
        return limits

    def applied(self, reward: pc.Expression) -> pc.Expression:
        clipped = pc.min_element_wise(pc.max_element_wise(reward, float(self.least)), float(self.most))
        return pc.if_else(pc.abs(clipped) >= self.wild, 0.0, clipped)


class ArmRewards(NamedTuple):
    decisions: int
    counted: int
    late: int
    lost: int
    delay: float  # In seconds. Most of its rewards took no longer.

    def share(self, count: int) -> float | None:
        return count / (self.counted + self.lost) if self.counted + self.lost else None


class ArmSums:
    def __init__(self, run: Snapshot, undone: Sequence[range]) -> None:
        self._root = run.log_root
        stored = open_table(run.log_root, "arm_sums")
        self._table = ds.dataset(ARM_SUMS.empty_table()) if stored is None else stored
        self._counted = run.committed
        for stretch in undone:
            self._counted &= (pc.field("segment") < stretch.start) | (pc.field("segment") >= stretch.stop)

    def rewards(self, test: str, arms: Sequence[str]) -> dict[str, ArmRewards]:
        steps = pc.ceil(pc.multiply(pc.log2(pc.add(self._column("delay"), 1.0)), _STEPS_PER_OCTAVE))
        sums = self._sums(test, pc.scalar(True), {"step": steps}, {name: self._column(name) for name in _COUNTS})
        found = {}
        for arm in arms:
            own = sums.filter(pc.field("arm") == arm).sort_by("step")
            totals = [pc.sum(own[name], min_count=0).as_py() for name in _COUNTS]
            found[arm] = ArmRewards(totals[0], totals[1], totals[2], totals[3], _most_delays(own))
        return found

    def users(self, test: str, ripe_until: int | None, limits: Limits) -> pa.Table:
        """Each arm's and unit's `decisions`, `reward`, `squares` and `largest` size. With one stream all are ripe."""
        is_ripe = pc.scalar(True)
        if ripe_until is not None:
            time = self._column("time")
            is_ripe = time.is_null() | (time <= pa.scalar(as_time(ripe_until), ARM_SUMS.field("time").type))
        decisions, reward, earlier = pc.field("decisions").cast("double"), pc.field("reward"), self._column("earlier")
        # A row from before that column stands for equal rewards.
        each = pc.coalesce(self._column("each"), reward / pc.max_element_wise(decisions, 1.0))
        amended = pc.if_else(pc.coalesce(each != earlier, False), reward / (each - earlier), 0.0)
        earlier = pc.coalesce(earlier, 0.0)
        now, before = limits.applied(each), limits.applied(earlier)
        columns = {
            "decisions": pc.field("decisions"),
            "reward": reward + (decisions + amended) * (now - each) - amended * (before - earlier),
            "squares": (decisions + amended) * now * now - amended * before * before,
            "largest": pc.abs(now),
        }
        sums = self._sums(test, is_ripe, {"unit": pc.field("unit")}, columns)
        return sums.filter(pc.field("decisions") > 0)

    def _column(self, name: str) -> pc.Expression:
        """A table gains a column only with its next commit."""
        return (
            pc.field(name)
            if name in self._table.schema.names
            else pc.scalar(pa.scalar(None, ARM_SUMS.field(name).type))
        )

    def _sums(
        self, test: str, where: pc.Expression, keys: Mapping[str, pc.Expression], values: Mapping[str, pc.Expression]
    ) -> pa.Table:
        """Added up as they are read, so that memory follows the users and not the decisions."""
        rows = self._counted & (pc.field("ab_test") == test) & where
        columns = {"arm": pc.field("arm"), **keys, **values}
        totals = [(name, "hash_max" if name == "largest" else "hash_sum", None, name) for name in values]
        plan = [
            acero.Declaration("scan", acero.ScanNodeOptions(self._table, filter=rows)),
            acero.Declaration("filter", acero.FilterNodeOptions(rows)),
            acero.Declaration("project", acero.ProjectNodeOptions(list(columns.values()), list(columns))),
            acero.Declaration("aggregate", acero.AggregateNodeOptions(totals, ["arm", *keys])),
        ]
        with reading(self._root):
            return acero.Declaration.from_sequence(plan).to_table(use_threads=False)


def _most_delays(by_step: pa.Table) -> float:
    rewarded = by_step.filter(pc.field("step").is_valid())
    if not len(rewarded):
        return 0.0
    counts = rewarded["rewards"].to_numpy().cumsum()
    step = rewarded["step"][int(np.searchsorted(counts, _SHARE_COVERED * counts[-1]))].as_py()
    return float(2 ** (step / _STEPS_PER_OCTAVE) - 1)


def silent_arms(arms: Mapping[str, ArmRewards]) -> list[str]:
    """Those that have too few rewards to tell their delay, and fewer than the others would lead one to expect."""
    best_rate = max(own.counted / max(own.decisions, 1) for own in arms.values())
    return [
        arm for arm, own in arms.items() if own.counted < _FEW_REWARDS and best_rate * own.decisions >= _ENOUGH_REWARDS
    ]


def ripe_until(arms: Mapping[str, ArmRewards], flow: RewardFlow | None) -> int | None:
    """The time of the last ripe decisions."""
    if flow is None:
        return None
    needed = round(_SAFETY_FACTOR * max(own.delay for own in arms.values()) * MICROSECONDS)
    return flow.heard_until - (flow.attribution if silent_arms(arms) else min(needed, flow.attribution))
