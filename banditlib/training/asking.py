"""Matching a run's slices and fixed policies with what its log has kept, before any task is started."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from banditlib.config import Config, Variant
from banditlib.core.encoding import Encoding
from banditlib.core.errors import BanditError
from banditlib.core.events import Events
from banditlib.core.extras import KEPT, POSITION
from banditlib.core.markers import SegmentMarker
from banditlib.core.profile import LAST_POSITION, OTHER_SLICE, Cut, Profile, position_name
from banditlib.formats.table.columns import find_column
from banditlib.formats.table.settings import EVERY_COLUMN, TableSettings
from banditlib.ingestion.needs import (
    fixed_policies,
    model_inputs,
    refuse_without_table,
    role_columns,
    role_of,
    sliced_columns,
)
from banditlib.learning.binding import slots_of
from banditlib.learning.fixed.columns import has_scores_by_item, kept_column
from banditlib.learning.fixed.model import TIME, USER, ColumnSource, FrameLayout, coded_text, kind_of
from banditlib.learning.plan import Questions
from banditlib.policies.fixed import FixedPolicy
from banditlib.store.blocks import decode_block, every_extra
from banditlib.store.tables import Tables

# A model is known by its choices on the log's first events: so many of them, or as many as have so many candidates.
_TRIAL_EVENTS = 2_000
_TRIAL_CANDIDATES = 100_000


class Asking:
    def __init__(self, log: Tables, config: Config) -> None:
        self.model_digests: dict[str, str] = {}  # By label, once the log has an event.
        self._log = log
        self._config = config
        self._fixed = fixed_policies(config)
        self.has_fixed_policies = bool(self._fixed)
        self._table = TableSettings()
        self._encoding: Encoding | None = None
        self._profile = Profile()
        self._next_segment = 0
        self._frames: dict[str, FrameLayout] = {}
        self._has_events = False

    def follow(self, segments: Sequence[SegmentMarker]) -> None:
        """Take note of the log's next segments."""
        for marker in segments:
            if marker.segment < self._next_segment:
                continue
            self._next_segment = marker.segment + 1
            if marker.segment == 0:
                self._begin(marker)
            self._profile = self._profile.then([marker.profile])
            if marker.events and not self._has_events:
                self._has_events = True
                self._try_fixed_policies(marker)

    def questions(self) -> Questions:
        table = self._table
        cuts = []
        for name in dict.fromkeys(self._kept(name, "slices") for name in sliced_columns(table, self._config)):
            cuts.append(Cut(name, (*self._profile.values.get(name, ()), OTHER_SLICE)))
        cuts += [Cut(outcome=name) for name in table.outcomes]
        if table.position:
            cuts += [Cut(table.position, tuple(map(position_name, range(LAST_POSITION + 1)))), Cut()]
        columns = {one.label: self._kept(own.column, f"policies.{one.group}") for one, own in self._fixed if own.column}
        return Questions(
            cuts=tuple(cuts),
            position=table.position or None,
            columns=columns,
            frames=self._frames,
            has_scores=any(policy.scores for _, policy in self._fixed),
            has_candidates=self._encoding is None or self._encoding.has_candidates is not False,
            list_separator=table.list_separator,
        )

    def check_models(self, run: str, stored: Mapping[str, str]) -> None:
        """A run stores no model, so nothing else would tell that it is being resumed with another."""
        for label, digest in stored.items():
            if self.model_digests.get(label, digest) != digest:
                raise BanditError(
                    f"{run} was started with another model for {label}: this one chooses otherwise on the log's "
                    "first events. Use the same model or another --out"
                )

    def _begin(self, first: SegmentMarker) -> None:
        stored = (first.settings or {}).get("table")
        if stored is None:
            refuse_without_table(self._config)
        else:
            self._table = TableSettings.parse({key: value for key, value in stored.items() if key != "items"})
        self._encoding = first.encoding

    def _kept_names(self) -> list[str]:
        return sorted({*self._table.keep, *self._profile.values} - {EVERY_COLUMN})

    def _kept(self, name: str, asker: str) -> str:
        """The name under which the log has kept a column."""
        kept = self._kept_names()
        place = find_column(kept, name, self._log.root)
        if place is None:
            raise BanditError(
                f"{asker}: the log {self._log.root} has not kept the column '{name}' "
                f"(it has kept {', '.join(kept) or 'none'}); name it in table.keep, and ingest again"
            )
        return kept[place]

    def _try_fixed_policies(self, first: SegmentMarker) -> None:
        """On the start of the log, which also shows the types of a model's columns."""
        to_try = [(variant, policy) for variant, policy in self._fixed if policy.scores or policy.model is not None]
        if not to_try:
            return
        blocks = self._log.first_blocks(first.segment)
        start = Events.concatenate([decode_block(block, None, every_extra) for block in blocks]).in_order()
        for variant, policy in to_try:
            if policy.scores:
                self._check_order_of_scores(variant, self._kept(policy.scores, f"policies.{variant.group}"), start)
            else:
                self._frames[variant.label] = self._frame_layout(variant, policy, start)
                self.model_digests[variant.label] = self._digest(variant, start)

    def _check_order_of_scores(self, variant: Variant, name: str, start: Events) -> None:
        assert self._encoding is not None
        if self._encoding.has_candidates is False and not has_scores_by_item(kept_column(start, name)):
            raise BanditError(
                f"policies.{variant.group}: the log has no column of candidates, so nothing says which item each score "
                f"in '{name}' is for; add that column, or give the scores by item, as in " + '{"a": 0.2, "b": 0.7}'
            )

    def _frame_layout(self, variant: Variant, policy: FixedPolicy, start: Events) -> FrameLayout:
        table, encoding = self._table, self._encoding
        assert encoding is not None
        if self._config.minimise and not callable(policy.loaded_model()):
            raise BanditError(
                f"policies.{variant.group}: the highest score is chosen even with minimise, and an estimator may "
                "predict a cost; give a function whose scores are higher for better candidates"
            )
        roles = {key: name for key, name in role_columns(table).items() if key != USER or encoding.centres is None}
        names = model_inputs(table, variant.label, policy) or [*roles.values(), *self._kept_names()]
        decimal = table.decimal or ("," if encoding.decimal_comma else None)
        columns = {}
        for name in names:
            role = role_of(table, name)
            key = role if role in roles else KEPT + self._kept(name, f"policies.{variant.group}")
            assert key is not None
            if key in (TIME, POSITION):
                columns[name] = ColumnSource(key)
            else:
                columns[name] = ColumnSource(
                    key, self._profile.kinds.get(key) or kind_of(coded_text(start, key)[0], decimal)
                )
        return FrameLayout(columns, decimal)

    def _digest(self, variant: Variant, start: Events) -> str:
        candidates_so_far = np.diff(start.pool_offsets)[start.pool].cumsum()
        count = min(int(np.searchsorted(candidates_so_far, _TRIAL_CANDIDATES)) + 1, _TRIAL_EVENTS, len(start))
        trial = start.take(np.arange(count))
        decide = Questions(frames=self._frames).decider(variant)
        assert decide is not None
        given = decide(trial, slots_of(trial, self._profile.positions))
        return hashlib.sha256(b"".join(column.tobytes() for column in given)).hexdigest()[:16]
