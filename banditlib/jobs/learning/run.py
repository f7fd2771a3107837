"""Adding to a run: checking what is stored when a job starts, and committing what its tasks have learnt."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa

from banditlib.backends.base import Backend
from banditlib.backends.outcome import Outcome
from banditlib.config import Config
from banditlib.core.markers import QUESTIONS_VERSION, Marker, Notice, PairSums, ProgressMarker, SegmentMarker, Totals
from banditlib.core.profile import Attention
from banditlib.core.training import RECIPES
from banditlib.core.traits import TRAITS
from banditlib.engine.breakdown_rows import BREAKDOWNS, breakdown_rows
from banditlib.engine.breakdowns import GroupSums
from banditlib.engine.metrics import METRICS, segment_metrics
from banditlib.engine.questions import Questions
from banditlib.engine.records import Records
from banditlib.jobs.learning.asking import Asking
from banditlib.jobs.learning.flaws import flawed_events, refuse_many_faults
from banditlib.jobs.learning.identity import check_settings, inheriting, recipes, run_settings
from banditlib.jobs.learning.integrity import check_breakdowns, check_feature_changes, check_run
from banditlib.jobs.learning.task import Measured, Merged, Noticed
from banditlib.policies.traits import traits_of
from banditlib.store.layouts import fingerprint
from banditlib.store.log import check_learnt_from, check_whole
from banditlib.store.schemas import CAROUSEL, COPIED, ITEM_STATE, LAYOUTS, MODELS, RUN_TABLES, USER_STATE
from banditlib.store.tables import NewRows, Tables


class RunWriter:
    def __init__(self, backend: Backend, run: Tables, log: Tables, config: Config) -> None:
        """Check the run against the settings and the log, and clear away any unfinished commit."""
        if config.learn_from == "all":
            run.uncompressed.add("user_state")  # Such records hardly shrink, and plain ones can be read one by one.
        self._run = run
        self._log_root = None if log.root == run.root else log.root

        learnt = run.progress()
        segments = log.segments()
        self._recipes = recipes(config)
        if learnt:
            config = inheriting(run.root, learnt[-1].settings, config)
            check_settings(run.root, learnt[-1].settings, config)
            check_learnt_from(run.root, learnt, log.root, segments)
            check_run(backend, run, learnt, config)
            check_feature_changes(run, segments[: len(learnt)])
        else:
            for name, schema in (("user_state", USER_STATE), ("item_state", ITEM_STATE), ("metrics", METRICS)):
                run.check_ours(name, schema)
        if log is not run:
            check_whole(log, segments)
        run.check_not_restored("progress", len(learnt), RUN_TABLES)

        self.asking = Asking(log, config)
        self.asking.follow(segments[: len(learnt)])
        if learnt:
            self.asking.check_models(run.root, learnt[-1].settings.get(MODELS, {}))
            if cuts := self.asking.questions().cuts:
                check_breakdowns(run, learnt, len(cuts))
        run.check_ours("breakdowns", BREAKDOWNS)
        for name in [*RUN_TABLES, "breakdowns"]:
            run.discard_from(name, len(learnt) if learnt else COPIED)

        self.config = config  # What the markers record.
        # A live run has a marker for each micro-batch, so only what is needed of them is kept.
        self.first = learnt[0] if learnt else None
        self.last = learnt[-1] if learnt else None
        self.first_with_events = next((marker for marker in learnt if marker.events), None)
        self.commits = sum(marker.committed_at is not None for marker in learnt)
        self.totals = Totals().plus(learnt)

    @property
    def next_segment(self) -> int:
        return self.last.segment + 1 if self.last else 0

    def commit(
        self,
        segments: Sequence[SegmentMarker],
        outcome: Outcome,
        records: Mapping[str, Records],
        questions: Questions,
        started: float,
    ) -> None:
        """`started` is when work on these segments began, by the monotonic clock."""
        settings = run_settings(self.config) | {LAYOUTS: {label: fingerprint(own) for label, own in records.items()}}
        settings[TRAITS] = self._traits(self.first or segments[0])
        settings[RECIPES] = self._recipes
        if self.asking.model_digests:
            settings[MODELS] = self.asking.model_digests
        labels = list(records)
        by_segment = defaultdict(list)
        for one in outcome.results(Measured):
            by_segment[one.segment].append(one)

        noticed = {one.segment: one.notices for one in outcome.results(Noticed)}
        metrics = []
        breakdowns = []
        markers: list[ProgressMarker] = []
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
            notices = [*noticed.get(segment.segment, []), *(one.as_notice() for one in flawed)]
            own_settings = settings | self._carousel(questions, segment.profile.positions, markers)
            markers.append(self._marker(segment, own_settings, _pair_sums(labels, pairs), notices))

        (merged,) = outcome.results(Merged)
        events = sum(segment.events for segment in segments)
        is_first = self.last is None  # Every table exists from the first commit on.
        rows: dict[str, NewRows] = {}
        if events or is_first:
            rows["user_state"] = outcome.rows("user_state")
            rows["metrics"] = pa.concat_tables(metrics)
            if breakdowns:
                rows["breakdowns"] = pa.concat_tables(breakdowns)
        if merged.changed_items or is_first:
            rows["item_state"] = outcome.rows("item_state")

        def finished_markers() -> list[ProgressMarker]:
            markers[-1] = _ending_commit(markers[-1], merged, events, started)
            return markers

        self._run.commit_progress(rows, finished_markers)
        self._remember(markers)

    def _traits(self, first: Marker) -> dict[str, Any]:
        """Reading the policies' code takes longer than a small commit, so the last commit's are used again."""
        if self.last and TRAITS in self.last.settings:
            return dict(self.last.settings[TRAITS])
        assert first.encoding is not None
        shape = self.config.shape(first.encoding.item_features, first.encoding.user_features)
        deploys = self.config.learning_share < 1
        return {one.label: traits_of(one.policy, shape, deploys)._asdict() for one in self.config.variants()}

    def _carousel(
        self, questions: Questions, positions: Sequence[Attention], pending: Sequence[ProgressMarker]
    ) -> dict[str, Any]:
        """So that the report needs no log. A segment without events has the positions of the one before it."""
        if questions.position is None:
            return {}
        previous = pending[-1] if pending else self.last
        if previous and not positions:
            return {CAROUSEL: previous.settings[CAROUSEL]}
        return {CAROUSEL: {"column": questions.position, "positions": [one.model_dump() for one in positions]}}

    def _marker(
        self, segment: SegmentMarker, settings: dict[str, Any], pairs: list[PairSums], notices: list[Notice]
    ) -> ProgressMarker:
        copied = {field: getattr(segment, field) for field in Marker.model_fields}
        copied["notices"] = [*segment.notices, *notices]
        if self.config.minimise or self.config.reward_model == "context" or self.asking.has_fixed_policies:
            copied["format_version"] = QUESTIONS_VERSION
        return ProgressMarker(**copied, log=self._log_root, settings=settings, pairs=pairs)

    def _remember(self, markers: Sequence[ProgressMarker]) -> None:
        self.first = self.first or markers[0]
        self.last = markers[-1]
        self.commits += 1
        self.totals = self.totals.plus(markers)


def _pair_sums(labels: Sequence[str], pairs: np.ndarray) -> list[PairSums]:
    return [
        PairSums(labels[one], labels[other], *pairs[one, other].tolist())
        for one in range(len(labels))
        for other in range(one)
    ]


def _ending_commit(marker: ProgressMarker, merged: Merged, events: int, started: float) -> ProgressMarker:
    now = datetime.now(UTC)
    seconds = time.monotonic() - started
    return marker.model_copy(
        update={
            "shared_state": merged.shared_state,
            "committed_at": now,
            "seconds": seconds,
            "events_per_second": events / seconds,
            "lag_seconds": (now - marker.last_time).total_seconds() if marker.last_time else None,
        }
    )
