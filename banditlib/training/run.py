"""Adding to a run: checking what is stored when a job starts, and committing what its tasks have learnt."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa

from banditlib.config import Config
from banditlib.core.errors import BanditError
from banditlib.core.markers import Marker, PairSums, ProgressMarker, SegmentMarker, SharedState, StateBase, Traits
from banditlib.core.notices import EXAMPLES, Code, Flawed, Notice
from banditlib.core.profile import Carousel
from banditlib.core.tally import Tally
from banditlib.engines.base import Engine
from banditlib.engines.outcome import Outcome
from banditlib.learning.binding import Flaws
from banditlib.learning.breakdowns import GroupSums
from banditlib.learning.metrics import breakdown_rows, segment_metrics
from banditlib.learning.plan import Questions
from banditlib.policies.registry import traits_of
from banditlib.store.history import LogHistory, RunHistory
from banditlib.store.layouts import fingerprint
from banditlib.store.migrate.state import upgraded
from banditlib.store.schemas import STATE_KEYS
from banditlib.store.tables import NewRows, Tables
from banditlib.store.tallies import tally_columns, total_of, unpacked
from banditlib.training.asking import Asking
from banditlib.training.checks import (
    check_breakdowns,
    check_run,
    check_settings,
    clear_unfinished,
    recipes,
    run_settings,
)
from banditlib.training.commit import Commit
from banditlib.training.task import Measured, Merged, PolicyNotices

logger = logging.getLogger(__name__)


def flawed_events(shards: Sequence[Flaws]) -> list[Flawed]:
    found = []
    for kind in sorted({kind for shard in shards for kind in shard.counts}):
        examples = sorted(example for shard in shards for example in shard.examples[kind])
        events = sum(shard.counts[kind] for shard in shards)
        found.append(Flawed(*kind, events, [place for _, place in examples[:EXAMPLES]]))
    return found


def refuse_many_faults(flawed: Sequence[Flawed], segment: SegmentMarker, max_reject_share: float) -> None:
    """As with rejected lines, a live run goes on whatever their share."""
    for label in dict.fromkeys(one.policy for one in flawed):
        faults = [one for one in flawed if one.policy == label and one.flaw.is_fault]
        events = sum(one.events for one in faults)
        if events > max_reject_share * segment.events and segment.stream is None:
            raise BanditError(
                f"{label} has no usable choice on {events:,} of the {segment.events:,} events of {segment.name}, "
                f"over max_reject_share = {max_reject_share:g}: {'; '.join(map(str, faults))}"
            )


class RunWriter:
    def __init__(self, engine: Engine, run: Tables, log: Tables, config: Config) -> None:
        """Check the run against the settings and the log, and clear away any unfinished commit."""
        if config.learn_from == "all":
            run.uncompressed.update(STATE_KEYS)  # Such records hardly shrink, and plain ones can be read one by one.
        self._run = run
        self._log_root = None if log.root == run.root else log.root

        learnt, logged = RunHistory(run), LogHistory(log)
        self._recipes = recipes(config)
        if learnt:
            config = config.inheriting(learnt.last.settings["policies"])
            check_settings(run.root, upgraded(learnt).settings, config, has_own_log=self._log_root is None)
            self._recipes = learnt.last.recipes
            for name in config.removed_settings():
                logger.warning("%s no longer exists, and has no effect; remove it", name)
        else:
            config.refuse_removed_settings()
        check_run(engine, run, learnt, log, logged)

        self.asking = Asking(log, config)
        self.asking.follow(logged.landmarks(len(learnt)))
        if learnt:
            if not (learnt.first_with_events and logged.marker(learnt.first_with_events.segment).erased):
                self.asking.check_models(run.root, learnt.last.models)  # They are known by the log's first events.
            if cuts := self.asking.questions().cuts:
                check_breakdowns(run, learnt, len(cuts))
        clear_unfinished(run, learnt)

        self.config = config  # What the markers record.
        self.first = learnt.first if learnt else None
        self.last = learnt.last if learnt else None
        self.encoding = learnt.encoding if learnt else None
        self.first_with_events = learnt.first_with_events
        self.base = learnt.last.state_base if learnt else StateBase()
        self.starts: dict[str, str] = {}  # The digests of the model that `start_from` brings.
        self.commits = learnt.commits
        self.totals = learnt.totals
        self.tally = total_of(learnt.stored, len(learnt))

    @property
    def next_segment(self) -> int:
        return self.last.segment + 1 if self.last else 0

    def commit(
        self, commit: Commit, outcome: Outcome, started: float, write_state: Callable[[], None] | None = None
    ) -> None:
        """`started` is when work on its segments began, by the monotonic clock.

        `write_state` stands in for appending the outcome's rows of state.
        """
        segments, records, questions = commit.segments, commit.records, commit.plan.questions
        of_commit = {
            "log": self._log_root,
            "settings": run_settings(self.config),
            "layouts": {label: fingerprint(own) for label, own in records.items()},
            "traits": self._traits(self.first or segments[0]),
            "recipes": self._recipes,
            "models": self.asking.model_digests,
            "starts": self.starts if self.last is None else {},
            "state_base": self._base_after(commit),
            "erasures": self.last.erasures if self.last else 0,
        }
        labels = list(records)
        by_segment = defaultdict(list)
        for one in outcome.results(Measured):
            by_segment[one.segment].append(one)

        noticed = {one.segment: one.notices for one in outcome.results(PolicyNotices)}
        metrics = []
        breakdowns = []
        markers: list[ProgressMarker] = []
        tally = self.tally
        for segment in segments:
            by_shard = {one.shard: one.sums(len(labels), questions) for one in by_segment[segment.segment]}
            measured, pairs = segment_metrics(segment.segment, labels, by_shard)
            metrics.append(measured)
            shards = [by_shard[shard] for shard in sorted(by_shard)]
            if questions.cuts:
                total = GroupSums.total([shard.groups for shard in shards])
                breakdowns.append(breakdown_rows(segment.segment, labels, questions.cuts, total))
            flawed = flawed_events([shard.flaws for shard in shards])
            refuse_many_faults(flawed, segment, self.config.max_reject_share)
            fields: dict[str, Any] = segment.common_fields() | of_commit
            fields["notices"] = [*segment.notices, *noticed.get(segment.segment, [])]
            fields["notices"] += [one.as_notice() for one in flawed]
            if limited := sum(shard.flaws.limited for shard in shards):
                fields["notices"].append(Notice(Code.LIMITED_REWARD, "", limited))
            in_order = sorted(by_segment[segment.segment], key=lambda one: one.shard)
            own = Tally.of_shards([unpacked(one.tally) for one in in_order])
            tally = tally.then(own)
            fields |= tally_columns(segment.segment, own, tally)
            carousel = self._carousel(questions, segment, markers)
            markers.append(ProgressMarker(**fields, carousel=carousel, pairs=_pair_sums(labels, pairs)))

        (merged,) = outcome.results(Merged)
        events = sum(segment.events for segment in segments)
        is_first = self.last is None  # Every table exists from the first commit on.
        rows: dict[str, NewRows] = {}
        has_lessons = any(segment.has_lessons for segment in segments)
        if has_lessons or is_first:
            rows["metrics"] = pa.concat_tables(metrics)
            if breakdowns:
                rows["breakdowns"] = pa.concat_tables(breakdowns)
        if write_state:
            write_state()
        else:
            has_rows = {"user_state": has_lessons, "item_state": merged.changed_items}
            rows = {name: outcome.rows(name) for name in STATE_KEYS if has_rows[name] or is_first} | rows

        def finished_markers() -> list[ProgressMarker]:
            markers[-1] = ending_commit(markers[-1], merged.shared_state, events, started)
            return markers

        self._run.commit_progress(rows, finished_markers)
        self.remember(markers)
        self.tally = tally

    def _base_after(self, commit: Commit) -> StateBase:
        retired = commit.retired()
        if not len(retired):
            return self.base
        updates = self.base.retired_updates + commit.updates_of(retired)
        return self.base._replace(retired_in=commit.segments[0].segment, retired_updates=updates)

    def _traits(self, first: Marker) -> dict[str, Traits]:
        """Reading the policies' code takes longer than a small commit, so the last commit's are used again."""
        if self.last and self.last.traits.keys() == self.last.settings["policies"].keys():
            return self.last.traits
        assert first.encoding is not None
        shape = self.config.shape_of(first.encoding)
        deploys = self.config.learning_share < 1
        return {one.label: traits_of(one.policy, shape, deploys) for one in self.config.variants()}

    def _carousel(
        self, questions: Questions, segment: SegmentMarker, pending: Sequence[ProgressMarker]
    ) -> Carousel | None:
        """So that the report needs no log. A segment without events has the positions of the one before it."""
        if questions.position is None:
            return None
        positions = segment.profile.positions
        previous = pending[-1] if pending else self.last
        if previous and not positions:
            return previous.carousel
        return Carousel(column=questions.position, positions=positions)

    def remember(self, markers: Sequence[ProgressMarker]) -> None:
        self.first = self.first or markers[0]
        self.first_with_events = self.first_with_events or next((one for one in markers if one.events), None)
        self.last = markers[-1]
        self.encoding = markers[0].encoding or self.encoding
        self.base = self.last.state_base
        self.commits += 1
        self.totals = self.totals.plus(markers)


def _pair_sums(labels: Sequence[str], pairs: np.ndarray) -> list[PairSums]:
    return [
        PairSums(labels[one], labels[other], *pairs[one, other].tolist())
        for one in range(len(labels))
        for other in range(one)
    ]


def ending_commit(marker: ProgressMarker, shared: list[SharedState], events: int, started: float) -> ProgressMarker:
    now = datetime.now(UTC)
    seconds = time.monotonic() - started
    return marker.model_copy(
        update={
            "shared_state": shared,
            "committed_at": now,
            "seconds": seconds,
            "events_per_second": events / seconds,
            "lag_seconds": (now - marker.last_time).total_seconds() if marker.last_time else None,
        }
    )
