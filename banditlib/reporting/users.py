"""A run's users in its report: whether they are the unit of its intervals, the busiest, and any who decides it."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from banditlib.core.tally import WHOLE, Part
from banditlib.evaluation import findings
from banditlib.evaluation.comparison import Comparison
from banditlib.evaluation.estimates import quietly
from banditlib.evaluation.findings import Finding
from banditlib.evaluation.users import Timeline, UserSums
from banditlib.reporting.cells import format_for
from banditlib.reporting.figures import whole
from banditlib.reporting.tables import RunTables, busiest_users, current_users, is_sampled, snapshot_of, tally_of
from banditlib.store.tallies import timeline

_SHOWN, _SUSPECTS = 10, 100
_FEW = 30


class Users:
    """Of a run that has evaluated some events."""

    def __init__(self, run: RunTables) -> None:
        self._run = run
        self._labels = list(run.settings["policies"])
        self._evaluated = round(run.metrics["events"].sum() / len(self._labels))
        self._busiest = busiest_users(run, _SUSPECTS)
        whole_log = tally_of(run).users.get(WHOLE)
        self.sums = None if whole_log is None else UserSums(whole_log, self._labels)

        were_undone = run.progress["rollback_to"].notna().any()  # Their counts went back too.
        self._recur = snapshot_of(run).encoding.centres is None and (were_undone or (self._rows["events"] > 1).any())
        # Only the sums by group know that a row of a sampled log is one observation.
        are_whole = self.sums and self.sums.events == self._evaluated
        self.are_the_unit = bool((self._recur and are_whole) or (self.sums and is_sampled(run)))

    @cached_property
    def _rows(self) -> pd.DataFrame:
        return current_users(self._run, self._busiest)

    @property
    def should_be_the_unit(self) -> bool:
        return bool(self._recur and not self.are_the_unit)

    @property
    def by_part(self) -> Mapping[Part, np.ndarray]:
        return tally_of(self._run).users if self.are_the_unit else {}

    def of(self, part: Part) -> UserSums | None:
        return UserSums(self.by_part[part], self._labels) if self.are_the_unit else None

    def timeline(self) -> Timeline | None:
        if not self.are_the_unit:
            return None
        snapshot = snapshot_of(self._run)
        return Timeline(timeline(snapshot.marker_column, snapshot.last_segment + 1, self._evaluated), self._labels)

    def findings(self) -> Iterator[Finding]:
        if self.should_be_the_unit:
            yield findings.EVENTS_AS_UNIT.saying(
                "Users recur in this log, and some of it was learnt before runs kept sums by user. So the intervals "
                "may be too narrow, and no winner is named. Replay its log to a new --out."
            )
        elif self._recur and self.sums and np.count_nonzero(self.sums.groups[:, 0]) < _FEW > len(self._busiest):
            yield findings.FEW_USERS.saying(
                f"The intervals take the user as their unit, and the log has only {len(self._busiest)}. If its user "
                'ids stand for groups of people, set table.user_id = "" and name that column in table.user_features.'
            )

    @quietly
    def decisive(self, comparison: Comparison, best: str, rival: str) -> dict[str, Any] | None:
        """The user who causes most of the doubt about a lead, if one does."""
        if not (self.are_the_unit and self._recur) or self._rows.empty:
            return None
        without = {}
        for label in (best, rival):
            own, sums = self._rows[self._rows["policy"] == label].set_index("user_id"), comparison.sums[label]
            rewards, weights = (sums[name] - own[name] for name in ("match_weight_reward", "match_weight"))
            without[label] = rewards / weights
        lead = comparison.difference(best, rival)["ctr_difference"]
        leads = (without[best] - without[rival]).dropna()
        if leads.empty:
            return None
        user_id = (leads - lead).abs().idxmax()
        variance = sum(comparison.estimates[label].variance for label in (best, rival))
        if not (leads[user_id] - lead) ** 2 > (variance - 2 * comparison.covariance(best, rival)) / 2 > 0:
            return None
        events = self._rows["events"][self._rows["user_id"] == user_id].iloc[0]
        return {"user": user_id, "events": events, "ctr_difference": leads[user_id]}

    def figures(self) -> dict[str, Any]:
        users: dict[str, Any] = {user_id: {} for user_id in self._busiest[:_SHOWN]}
        for row in self._rows[self._rows["user_id"].isin(users)].itertuples():
            user = users[row.user_id]
            user.update(events=row.events, logged_ctr=row.logged_ctr)
            own = {"matched": row.matched, "clicks": whole(row.clicks), "ctr": row.ctr}
            user.setdefault("policies", {})[row.policy] = own
        return users


def decisive_finding(best: Mapping[str, Any], minimise: bool) -> Finding:
    user, rival = best["decisive_user"], best["runner_up"]["other"]
    lead = -user["ctr_difference"] if minimise else user["ctr_difference"]
    ahead, behind = (best["name"], rival) if lead > 0 else (rival, best["name"])
    return findings.ONE_DECISIVE_USER.saying(
        f"The result rests on one user, {user['user']}, who has {user['events']:,} events. Without them, {ahead} is "
        f"ahead of {behind} by {abs(lead):{format_for(best['ctr'])}}."
    )
