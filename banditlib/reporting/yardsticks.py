"""What the sums by group of users add to a report: the best single item, and the result without wild rewards."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from banditlib.core.markers import ProgressMarker
from banditlib.core.tally import CHOSEN, SINGLE_ITEM, WEIGHT, WEIGHTED_LESSON, Tally
from banditlib.evaluation import findings
from banditlib.evaluation.comparison import Comparison
from banditlib.evaluation.estimates import describe
from banditlib.evaluation.findings import Finding, listing
from banditlib.evaluation.users import UserSums, as_sums
from banditlib.evaluation.wild import count_wild


def single_item(tally: Tally, users: UserSums, are_clicks: bool, run: ProgressMarker) -> dict[str, Any]:
    own = as_sums(users.of_yardstick(SINGLE_ITEM), are_clicks)
    leads = {}
    for label in users.labels:
        both = Comparison({"policy": as_sums(users.of(label), are_clicks), "item": own}, {})
        leads[label] = both.difference("policy", "item")
    row = int(tally.items.sums[:, CHOSEN].argmax())
    lesson = tally.items.sums[row, WEIGHTED_LESSON] / tally.items.sums[row, WEIGHT]
    item_ctr = -lesson if run.settings["minimise"] else lesson
    favourite = {"item": tally.items.keys[row].as_py(), "item_ctr": None if run.carousel else item_ctr}
    return favourite | {"events": users.events} | describe(own) | {"leads": leads}


def wild_rewards(tally: Tally, squares: float) -> np.ndarray:
    """Their rows of the tally's `largest`. `squares` is Σr² of the log."""
    return tally.largest[: count_wild(np.abs(tally.largest[:, 0]), squares)]


def without_wild(users: UserSums, wild: np.ndarray, groups: dict[str, str], minimise: bool) -> dict[str, Any]:
    """`groups` has the name of the policy behind each label."""
    tame = users.without(wild)
    comparison = Comparison({label: as_sums(tame.of(label), False) for label in users.labels}, {}, minimise=minimise)
    ranked = comparison.ranked()
    rivals = [label for label in ranked if groups[label] != groups[ranked[0]]]
    return {
        "rewards": wild[:, 0].tolist(),
        "logged_ctr": comparison.log.value,
        "policies": {label: describe(sums) for label, sums in comparison.sums.items()},
        "leader": ranked[0] if ranked else None,
        "runner_up": {"other": rivals[0]} | comparison.difference(ranked[0], rivals[0]) if rivals else None,
    }


def named_rewards(rewards: Sequence[float]) -> str:
    return f"the reward{'s' * (len(rewards) > 1)} of {listing([f'{reward:,.10g}' for reward in rewards])}"


def wild_finding(rewards: Sequence[float], where: str, remedy: str) -> Finding:
    return findings.WILD_REWARDS.saying(
        f"In {where}, nothing else comes near {named_rewards(rewards)}, which widens every interval. To limit "
        f"rewards afterwards, {remedy}."
    )
