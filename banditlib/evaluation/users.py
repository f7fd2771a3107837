"""The user as the unit of an interval. Users fall into groups by a hash, and the groups are independent samples."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from banditlib.core import tally
from banditlib.evaluation.totals import BY_USER, Sums

ByUser = Mapping[str, np.ndarray]  # By the name of a sum, its part in each group.


class UserSums(NamedTuple):
    groups: np.ndarray  # As in a `Tally`.
    labels: Sequence[str]  # Of all the run's policies, in any order.

    @property
    def events(self) -> int:
        return round(self.groups[:, 0].sum())

    def of(self, label: str) -> ByUser:
        start = tally.FIRST_POLICY_COLUMN + len(tally.POLICY_TERMS) * sorted(self.labels).index(label)
        return self._named(tally.POLICY_TERMS, start)

    def of_yardstick(self, name: str) -> ByUser:
        start = len(tally.LOG_TERMS) + len(tally.YARDSTICK_TERMS) * tally.YARDSTICKS.index(name)
        return self._named(tally.YARDSTICK_TERMS, start)

    def _named(self, terms: Sequence[str], start: int) -> ByUser:
        own = zip(terms, self.groups.T[start:], strict=False)
        return dict(zip(tally.LOG_TERMS, self.groups.T, strict=False)) | dict(own)

    def without(self, rewards: np.ndarray) -> "UserSums":
        """With some of a tally's `largest` rewards taken as 0, in the log's mean and in the replay estimates."""
        yardsticks = len(tally.LOG_TERMS) + len(tally.YARDSTICK_TERMS) * np.arange(len(tally.YARDSTICKS))
        policies = tally.FIRST_POLICY_COLUMN + len(tally.POLICY_TERMS) * np.arange(len(self.labels))
        columns = 1 + np.concatenate([[0], yardsticks, policies])  # Each sum of rewards follows that of its weights.
        groups = self.groups.copy()
        for reward, group, *weights in rewards:
            groups[int(group), columns] -= reward * np.array([1.0, *weights])
        return self._replace(groups=groups)


def with_users(sums: Mapping[str, Sums], users: UserSums | None) -> dict[str, Sums]:
    """By label. Without `users`, the events or the pages are taken as independent."""
    return {label: {**own, BY_USER: users.of(label)} if users else own for label, own in sums.items()}


def as_sums(by_user: ByUser, are_clicks: bool) -> Sums:
    """Enough for the replay estimate and its intervals."""
    sums = {name: parts.sum() for name, parts in by_user.items()}
    return sums | {BY_USER: by_user, "logged_reward2": sums["logged_reward"] if are_clicks else np.nan}


def errors_of(by_user: ByUser, y: str, g: str) -> np.ndarray:
    """How far each group moves Σy/Σg, as in a jackknife. So one that has most of the events cannot look usual."""
    value = by_user[y].sum() / by_user[g].sum()
    with np.errstate(all="ignore"):
        moves = (by_user[y] - value * by_user[g]) / (by_user[g].sum() - by_user[g])
        return np.asarray(moves * _widening(by_user["events"]))


def _widening(events: np.ndarray) -> float:
    """Student's quantile over the normal's, for as many equal groups as these are worth.

    It is Cornish and Fisher's series, since SciPy's function takes longer to import than a report takes to make.
    """
    freedom = max(events.sum() ** 2 / np.square(events).sum() - 1, 1.0)
    return float(np.polyval([0.811, 1.304, 1.440, 1.210, 1.0], 1 / freedom))


class Timeline(NamedTuple):
    """The groups' sums so far, at some moments of a log. Only there can it be cut."""

    points: Sequence[np.ndarray]
    labels: Sequence[str]

    @property
    def ends(self) -> np.ndarray:
        """In events."""
        return np.array([round(point[:, 0].sum()) for point in self.points])

    def between(self, first: int, last: int) -> UserSums:
        """From after one of the `ends`, or from 0, to another."""
        before, through = np.searchsorted(self.ends, [first, last], "right") - 1
        return UserSums(self.points[through] - (self.points[before] if first else 0.0), self.labels)
