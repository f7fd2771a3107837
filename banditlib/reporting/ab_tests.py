"""The A/B tests in a run's log, as the report's `ab_tests` and its findings on them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.messages import CONTROL, ABTest
from banditlib.core.notices import Code
from banditlib.core.tally import LARGEST_REWARDS
from banditlib.core.training import digests
from banditlib.evaluation import findings, online
from banditlib.evaluation.findings import Finding
from banditlib.evaluation.online import ArmUsers
from banditlib.evaluation.wild import count_wild
from banditlib.reporting.arm_sums import ArmRewards, ArmSums, Limits, ripe_until, silent_arms
from banditlib.reporting.cells import Summary
from banditlib.reporting.tables import RunTables, notices_of, snapshot_of
from banditlib.reporting.yardsticks import wild_finding
from banditlib.store.history import undone_segments
from banditlib.store.snapshot import Snapshot

_UNEVEN_LOSS, _LEAST_LOST = 0.05, 5
_NO_LIFT = dict.fromkeys(("difference", "difference_low", "difference_high", "lift", "lift_low", "lift_high", "claim"))


class Recorded(NamedTuple):
    """What a run's markers say of its tests. Each is keyed by its text, and that with the latest decisions is last."""

    standing: Counter[str]  # Decisions.
    undone: Counter[str]
    undone_segments: list[range]


def recorded_tests(run: RunTables) -> Recorded:
    rolling_back = run.progress.dropna(subset="rollback_to")
    rollbacks = dict(zip(rolling_back["segment"], rolling_back["rollback_to"].astype(int), strict=True))
    recorded = Recorded(Counter(), Counter(), undone_segments(rollbacks, snapshot_of(run).last_segment))
    for segment, notice in notices_of(run):
        if notice.code == Code.AB_DECISIONS and notice.events:  # One without any tells of late rewards.
            text = notice.subject
            recorded.standing[text] = recorded.standing.pop(text, 0)
            is_undone = any(segment in stretch for stretch in recorded.undone_segments)
            (recorded.undone if is_undone else recorded.standing)[text] += notice.events
    return recorded


def judge_tests(
    run: RunTables, recorded: Recorded, here: Summary, before: Summary | None, limits: Limits
) -> tuple[list[dict[str, Any]], list[Finding]]:
    """`here` is the rest of the run's report, and `before` that of the run that it started from."""
    snapshot = snapshot_of(run)
    sums = ArmSums(snapshot, recorded.undone_segments)
    results, found = [], []
    for text, decisions in recorded.standing.items():
        test = ABTest.parse(text)
        assert test is not None  # No other was counted.
        rewards = sums.rewards(text, list(test.shares))
        if sum(own.decisions for own in rewards.values()) != decisions:
            lost = f"The table arm_sums of {snapshot.log_root} is gone or was changed, so no A/B test can be judged."
            return [], [findings.LOST_AB_TESTS.saying(lost)]
        until = ripe_until(rewards, snapshot.last.reward_flow)
        ripe = sums.users(text, until, limits)
        result: dict[str, Any] = _judged(test, ripe, here["minimise"]) | {"without_wild": None}
        if wild := _wild_sizes(ripe):
            tame = sums.users(text, until, limits._replace(wild=wild[-1]))
            result["without_wild"] = {"rewards": wild, "arms": _judged(test, tame, here["minimise"])["arms"]}
        for arm, figures in result["arms"].items():
            own = rewards[arm]
            figures["waiting"] = own.decisions - figures["decisions"]
            figures["late_share"], figures["lost_share"] = own.share(own.late), own.share(own.lost)
            figures["offline"] = _offline(here, arm)
            figures["offline_before"] = _offline_before(before, arm)
        result["loss_is_uneven"] = _loses_unevenly(rewards)
        doubts = list(_doubts(result, silent_arms(rewards)))
        if result["split_is_off"] or result["loss_is_uneven"]:
            for figures in [*result["arms"].values(), *(result["without_wild"]["arms"].values() if wild else ())]:
                figures["claim"] = None
        results.append(result | {"undone": recorded.undone[text]})
        found += doubts
    return results, found


def began_with(run: Snapshot, start: Snapshot) -> bool:
    """Whether the latest model of `start` is the one that `run` copied."""
    copied = run.first.starts
    latest = start.scan("progress", ["shared_state"], pc.field("segment") == start.last_segment).to_table()
    shared = {entry["policy"]: entry["state"] for entry in latest["shared_state"][0].as_py() or ()}
    return bool(copied) and copied.items() <= digests(shared).items()


def _users(of_test: pa.Table, arm: str) -> ArmUsers:
    own = of_test.filter(pc.field("arm") == arm)
    return ArmUsers(own["decisions"].to_numpy(), own["reward"].to_numpy())


def _wild_sizes(of_test: pa.Table) -> list[float]:
    largest = -np.sort(-of_test["largest"].to_numpy())[:LARGEST_REWARDS]
    largest = largest[largest > 0]
    return list(largest[: count_wild(largest, pc.sum(of_test["squares"], min_count=0).as_py())].tolist())


def _judged(test: ABTest, of_test: pa.Table, minimise: bool) -> dict[str, Any]:
    users = {arm: _users(of_test, arm) for arm in test.shares}
    control = next(iter(test.shares))
    split_p = online.split_p_value([len(own.rewards) for own in users.values()], list(test.shares.values()))
    split_is_off = split_p < online.SPLIT_ERROR_RATE
    arms = {}
    for arm, own in users.items():
        counts = {"share": test.shares[arm], "users": len(own.rewards), "decisions": int(own.decisions.sum())}
        arms[arm] = counts | {"ctr": own.mean if counts["users"] else None} | _NO_LIFT
        if arm != control and counts["users"] and len(users[control].rewards):
            arms[arm] |= _against(own, users[control], len(users) - 1, minimise)
    return {"name": test.name, "control": control, "split_p": split_p, "split_is_off": split_is_off, "arms": arms}


def _against(arm: ArmUsers, control: ArmUsers, comparisons: int, minimise: bool) -> dict[str, Any]:
    figures: dict[str, Any] = {"difference": arm.mean - control.mean}
    if control.mean > 0:
        figures["lift"] = arm.mean / control.mean - 1
    found = online.lift(arm, control, comparisons)
    if found is None:
        return figures
    figures["difference_low"], figures["difference_high"] = found.difference
    figures["lift_low"], figures["lift_high"] = found.relative or (None, None)
    if found.difference.low > 0 or found.difference.high < 0:
        is_higher = found.difference.low > 0
        figures["claim"] = "worse" if is_higher == minimise else "better"
    return figures


def _offline(summary: Summary, arm: str) -> dict[str, Any] | None:
    """A pinned version has none, since a replay follows its policy as it learns."""
    estimate = summary["policies"].get(arm)
    if estimate is None or not summary["verdict"]["supported"]:
        return None
    return {key: estimate[key] for key in ("ctr", "ctr_low", "ctr_high")}


def _offline_before(before: Summary | None, arm: str) -> dict[str, Any] | None:
    if before is None:
        return None
    if arm == CONTROL and arm not in before["policies"]:  # The caller's own order is what made that log.
        return {"ctr": before["logged_ctr"], "ctr_low": None, "ctr_high": None}
    return _offline(before, arm)


def _loses_unevenly(rewards: Mapping[str, ArmRewards]) -> bool:
    shares = [own.share(own.lost) or 0.0 for own in rewards.values()]
    return max(shares) - min(shares) > _UNEVEN_LOSS and max(own.lost for own in rewards.values()) >= _LEAST_LOST


def _doubts(result: Mapping[str, Any], silent: Sequence[str]) -> Iterator[Finding]:
    if result["split_is_off"]:
        yield _uneven_split(result)
    if result["loss_is_uneven"]:
        shares = [f"{arm['lost_share'] or 0:.1%} in {name}" for name, arm in result["arms"].items()]
        yield findings.UNEVEN_LOSS.saying(
            f"In the A/B test {result['name']}, the share of rewards that came too late to count is "
            f"{findings.listing(shares)}. So its lift cannot be trusted; raise live.attribution_hours."
        )
    if result["without_wild"]:
        remedy = "report with --reward-max or --reward-min"
        yield wild_finding(result["without_wild"]["rewards"], f"the A/B test {result['name']}", remedy)
    if silent:
        yield findings.SILENT_ARM.saying(
            f"In the A/B test {result['name']}, {findings.listing(silent)} has had hardly any rewards. It may be "
            "broken, or its rewards slow. Until some come, only decisions older than live.attribution_hours count."
        )


def _uneven_split(result: Mapping[str, Any]) -> Finding:
    everyone = sum(arm["users"] for arm in result["arms"].values())
    shares = [
        f"{name} has {arm['users'] / everyone:.1%} for its {arm['share']:.1%}" for name, arm in result["arms"].items()
    ]
    return findings.UNEVEN_SPLIT.saying(
        f"The users of the A/B test {result['name']} are not split as planned: {', '.join(shares)}. "
        "Some arm's records were probably lost or rejected, so its lift cannot be trusted."
    )
