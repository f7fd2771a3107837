"""A run's tables as pandas frames, read without a JVM and safely while its job is writing."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.core.errors import BanditError
from banditlib.core.markers import LIVE_START
from banditlib.core.notices import Notice
from banditlib.core.tally import Tally
from banditlib.engines.opening import open_stored_run
from banditlib.reporting.features import feature_frame
from banditlib.store.latest import latest_rows, without_retired
from banditlib.store.schemas import OF_POLICIES, REJECTS, STATE_KEYS
from banditlib.store.snapshot import Snapshot, open_table, reading
from banditlib.store.tallies import total_of

MAX_FRAME_EVENTS = 20_000_000  # About 6 GB in pandas.
_SYNTHETIC_PREFIX = "synthetic-clicks."
_OF_MARKERS = ("shared_state", "encoding", "settings", "pairs", *OF_POLICIES, "carousel", "state_base", "reward_flow")
_LEFT_OUT = ("state", "tally", "total", *_OF_MARKERS)


class RunTables:
    """A run as of one commit. Each frame is read on first use; open the run again to see later commits."""

    def __init__(self, path: str, snapshot: Snapshot | None = None) -> None:
        """Without a `snapshot`, the run is opened when it is first used."""
        self.path = path
        self._opened = snapshot

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        if self._opened is None:
            return f"<Run at {self.path}>"
        kind = "synthetic events" if self.synthetic else "events"
        return f"<Run of {len(self.settings['policies'])} policies on {self.progress['events'].sum():,} {kind}>"

    @cached_property
    def progress(self) -> pd.DataFrame:
        """One row for each segment that was learnt."""
        return self._frame("progress", ["segment"])

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """One row for each policy, period and kind of traffic."""
        return _by_weight(self, self._frame("metrics", ["policy", "segment", "period", "traffic"]))

    @cached_property
    def user_state(self) -> pd.DataFrame:
        """The current row of each policy and user, with the user's `ctr` and `logged_ctr`."""
        return current_users(self)

    @cached_property
    def item_state(self) -> pd.DataFrame:
        """The current row of each policy and item."""
        return self._current("item_state")

    @cached_property
    def events(self) -> pd.DataFrame:
        """One row for each event, in the order in which they were learnt."""
        count = self.progress["events"].sum()
        if count > MAX_FRAME_EVENTS:
            raise BanditError(
                f"{self.path} has {count:,} events, and pandas is given at most {MAX_FRAME_EVENTS:,}; "
                "use banditlib.read_events(run, spark)"
            )
        from banditlib.store.event_rows import read_event_frame  # Only the events wait for Numba to load.

        return read_event_frame(self._snapshot)

    @cached_property
    def rejects(self) -> pd.DataFrame:
        """The lines of the input that were not accepted."""
        if not self.progress["rejected"].any():
            return REJECTS.empty_table().to_pandas()
        log = self._snapshot.log_root
        table = open_table(log, "rejects")
        if table is None:
            raise BanditError(f"the rejected lines of {self.path} are in the log {log}, which is no longer there")
        with reading(log):
            return _sorted_frame(table.to_table(filter=self._snapshot.committed), ["segment", "file", "line"])

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The configuration, with defaults spelt out and sweeps expanded under `policies`."""
        return self._snapshot.settings

    @property
    def synthetic(self) -> bool:
        """Whether any of the events came from `banditlib generate`."""
        return bool(self.progress["name"].str.startswith(_SYNTHETIC_PREFIX).any())

    @cached_property
    def features(self) -> pd.DataFrame:
        """One row for each `place` in the users' vectors and the items', with its `feature` and any `category`."""
        return feature_frame(self._snapshot.encoding)

    @cached_property
    def _tally(self) -> Tally:
        return total_of(self._snapshot.marker_column, self._snapshot.last_segment + 1)

    @property
    def _snapshot(self) -> Snapshot:
        if self._opened is None:
            self._opened = open_stored_run(self.path)
        return self._opened

    def _columns(self, name: str) -> list[str]:
        return [column for column in self._snapshot.schema(name).names if column not in _LEFT_OUT]

    def _frame(self, name: str, order: list[str]) -> pd.DataFrame:
        return _sorted_frame(self._snapshot.read(name, self._columns(name)), order)

    def _current(self, name: str, where: pc.Expression | None = None) -> pd.DataFrame:
        rows = self._snapshot.read(name, self._columns(name), where)
        return _sorted_frame(without_retired(latest_rows(rows, STATE_KEYS[name])), ["policy", STATE_KEYS[name]])


def snapshot_of(run: RunTables) -> Snapshot:
    return run._snapshot


def tally_of(run: RunTables) -> Tally:
    return run._tally


def is_live(run: RunTables) -> bool:
    """Whether `learn` made it. A replay of such a run is not."""
    return (
        run._snapshot.log_root == run._snapshot.root
        and run._snapshot.first.name == LIVE_START
        and not run._snapshot.first.events
    )


def current_users(run: RunTables, user_ids: Sequence[str] | None = None) -> pd.DataFrame:
    where = None if user_ids is None else pc.field("user_id").isin(pa.array(user_ids, pa.string()))
    users = run._current("user_state", where)
    logged_ctr = float("nan") if is_sampled(run) else users["logged_reward"] / users["events"]  # It is by the row.
    return users.assign(ctr=users["match_weight_reward"] / users["match_weight"], logged_ctr=logged_ctr)


def busiest_users(run: RunTables, count: int) -> list[str]:
    """The ids with the most events, found without holding every user."""
    one_policy = pc.field("policy") == next(iter(run.settings["policies"]))
    scanner = run._snapshot.scan("user_state", ["user_id", "events"], one_policy)
    busiest = scanner.projected_schema.empty_table().to_pandas()
    with reading(run.path):
        for batch in scanner.to_batches():
            # A user's count only grows, so the largest is the current one.
            both = pd.concat([busiest, batch.to_pandas()])
            both = both.sort_values(["events", "user_id"], ascending=[False, True])
            busiest = both.drop_duplicates("user_id").head(count)
    return list(busiest["user_id"])


def notices_of(run: RunTables) -> list[tuple[int, Notice]]:
    """Each with its segment, in order."""
    by_segment = run.progress[["segment", "notices"]].itertuples()
    return [(row.segment, Notice(**notice)) for row in by_segment for notice in row.notices]


def reject_reasons(run: RunTables) -> Counter[str]:
    """How many lines were rejected for each reason. It is empty if the run's log can no longer be read."""
    snapshot = run._snapshot
    reasons: Counter[str] = Counter()
    with suppress(BanditError), reading(snapshot.log_root):
        table = open_table(snapshot.log_root, "rejects")
        batches = [] if table is None else table.to_batches(["reason"], snapshot.committed)
        for batch in batches:
            for entry in batch["reason"].value_counts().to_pylist():
                reasons[entry["values"]] += entry["counts"]
        return reasons
    return Counter()


def breakdown_rows(run: RunTables) -> pd.DataFrame | None:
    """None for a run without slices, positions or further outcomes."""
    snapshot = run._snapshot
    if not snapshot.has("breakdowns"):
        if snapshot.settings["slices"] or snapshot.last.carousel:
            raise BanditError(f"{run.path} has lost its table breakdowns")
        return None
    rows = snapshot.read("breakdowns", snapshot.schema("breakdowns").names)
    return _by_weight(run, _sorted_frame(rows, ["segment", "policy", "slice_column", "slice_value", "outcome"]))


def is_sampled(run: RunTables) -> bool:
    return bool(run.progress["event_weight"].notna().any())


def _by_weight(run: RunTables, sums: pd.DataFrame) -> pd.DataFrame:
    """In a sampled log, `events` becomes the number that the rows stand for, as all other sums count them."""
    weighted = sums.assign(events=sums["event_weight"]) if is_sampled(run) else sums
    return weighted.drop(columns="event_weight", errors="ignore")


def pair_sums(run: RunTables) -> dict[frozenset[str], list[float]]:
    """The `pairs` of `progress`, added over segments."""
    pairs = run._snapshot.read("progress", ["segment", "pairs"]).sort_by("segment")["pairs"]
    rows = pa.Table.from_struct_array(pc.list_flatten(pairs).combine_chunks()).to_pandas()
    sums = rows.groupby(["policy", "other"]).sum()
    return dict(zip(map(frozenset, sums.index), sums.to_numpy().tolist(), strict=True))


def _sorted_frame(rows: pa.Table, order: list[str]) -> pd.DataFrame:
    return rows.sort_by([(column, "ascending") for column in order]).to_pandas()
