"""One policy's state, and the compiled loop over it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.compiled.lanes import LANES
from banditlib.config import Variant
from banditlib.core.errors import BanditError
from banditlib.core.events import ANONYMOUS, Items
from banditlib.learning import late, loop, pages
from banditlib.learning.fixed.given import Given
from banditlib.learning.fixed.loop import run_given
from banditlib.learning.forgetting import Forgetting, middle_time
from banditlib.learning.merging import Mergeable, ShardChanges
from banditlib.learning.origin import Origin
from banditlib.learning.plan import Segment
from banditlib.learning.records import as_matrix
from banditlib.learning.sampling import join_parts
from banditlib.learning.sums import empty_sums
from banditlib.policies.base import Calibrated, FoldsFeatures, Policy, Shape, VisitNotes
from banditlib.policies.recall import known_items, recalls

# A young model merges whenever it may have grown by this share, but not after fewer events than this.
_EARLY_GROWTH, _LEAST_GAP = 0.25, 16
_SPARE_BYTES = 2**27
NO_NOTES = np.zeros((0, 0))


class Saved(NamedTuple):
    """A policy's item and shared state from an earlier commit."""

    item_rows: np.ndarray  # Indexes into the run's items.
    items: bytes
    shared: bytes
    some_retire: bool = False  # Whether other items have retired since that commit.


class Learner:
    def __init__(self, variant: Variant, shape: Shape, items: Items, frozen: bool, saved: Saved | None = None) -> None:
        origin = Origin(variant, shape)
        self.label = variant.label
        self.policy = variant.policy
        self.key = origin.key
        self.records = origin.records
        self.forgetting = Forgetting(origin, variant.half_life_hours, items) if variant.half_life_hours else None
        # Forgetting must tell a window's additions from what came before, even with one shard.
        self.merges = shape.merged or self.forgetting is not None

        shared = origin.shared() if saved is None else np.frombuffer(saved.shared, self.records.shared).copy()
        item_records = origin.items(items)
        origin.describe(item_records, shared)
        if recalls(self.records.user):
            shared["generation"] += saved is not None and saved.some_retire
            item_records["generation"] = shared["generation"]
        if saved is not None:
            item_records[saved.item_rows] = np.frombuffer(saved.items, self.records.item)
        self.items = Mergeable(item_records, self.records.item_sums, frozen)
        self.shared = Mergeable(shared, self.records.shared_sums, frozen)
        self.item_changed_in = np.full(len(items.ids), -1)
        self.users = np.zeros(0, self.records.user)

        self._user_count = 0
        self._origin = origin
        self._shape = shape
        self._settings = origin.settings
        self._item_ids = items.ids
        self._item_keys = origin.item_keys(items.ids)
        self._favourites = np.zeros((0, 2), np.int32)
        self._new_visitor = as_matrix(origin.users(ANONYMOUS))[0]
        self._known = known_items(self.items.records, self.records.user)
        self._loops: dict[Any, Any] = {}  # By template, once it is needed.
        self._refresh_merged = origin.compile(loop.refresh_merged)

    def add_users(self, ids: pa.Array) -> None:
        """Start new users, in the rows after those in use."""
        self.make_room(len(ids))
        self._origin.start_users(self.users[self._user_count : self._user_count + len(ids)], ids)
        self._user_count += len(ids)

    def make_room(self, more_users: int) -> None:
        in_use, count = self._user_count, self._user_count + more_users
        if count > len(self.users):
            spare = min(3 * count if in_use else count // 4, _SPARE_BYTES // self.records.user.itemsize)
            grown = np.zeros(max(count + spare, 2 * len(self.users)), self.records.user)
            as_matrix(grown)[:in_use] = as_matrix(self.users)[:in_use]  # NumPy copies records field by field.
            self.users = grown
            self._favourites = np.zeros((len(grown), 2), np.int32)

    def change_features(self, rows: np.ndarray, features: np.ndarray) -> None:
        """Give these items other features, between two windows. They keep what they have learnt."""
        if self.forgetting:  # A later commit would make the starts from the new features.
            starts = self._origin.items(Items(self._item_ids.take(rows), features))
            self.forgetting.replace_starts(rows, starts)

        items = self.items.records
        shared = self.shared.records
        differs = (items["features"][rows] != features).any(axis=1)
        folded = np.flatnonzero(differs & (items["updates"][rows] > 0))
        if isinstance(self.policy, FoldsFeatures) and len(folded):
            order = np.argsort(self._item_keys[rows[folded]])  # As in `merge`.
            for place in folded[order]:
                self.policy.refold_item(shared[0], items[rows[place]], features[place])
            self._refresh_merged(self._settings, shared, items, np.zeros(0, np.int64))
            self.shared.settle(np.arange(1))

        items["features"][rows] = features
        changed = items[rows]
        self._origin.describe(changed, shared)
        items[rows] = changed
        self.items.settle(rows)

    @property
    def wants_sample(self) -> bool:
        return isinstance(self.policy, Calibrated) and self.policy.wants_sample(self.shared.records[0])

    def calibrated(self, sample_parts: Sequence[list[np.ndarray]]) -> np.ndarray:
        """What the shared record becomes once it is fitted to a sample, as a row of numbers."""
        assert isinstance(self.policy, Calibrated)
        shared = self.shared.records.copy()
        sample = join_parts(sample_parts, self._item_keys, self.items.records["features"])
        self.policy.calibrate(shared[0], self._shape, sample)
        return as_matrix(shared)

    def adopt_calibration(self, shared_row: np.ndarray, segment: int) -> None:
        self.shared.journal.current[:] = shared_row
        self.items.settle(self.items.differing_rows())  # Without merges, nothing else has.
        self._origin.describe(self.items.records, self.shared.records)
        self._refresh_merged(self._settings, self.shared.records, self.items.records, np.zeros(0, np.int64))
        self.shared.settle(np.arange(1))
        changed_rows = self.items.differing_rows()
        self.items.settle(changed_rows)
        self.item_changed_in[changed_rows] = segment

    def extra_merges(self, segment: Segment, window: int) -> list[int]:
        """The positions in the coming segment at which it merges, besides the ends of windows."""
        positions = self._early_merges(window)
        if self.forgetting:
            positions += self.forgetting.steps_within(segment, window)
        return sorted(set(positions))

    def _early_merges(self, window: int) -> list[int]:
        """Shards that learn apart for long beside what they share find hidden features that do not add up."""
        if not (self._shape.merged and self.policy.merges_early()):
            return []
        learnt = self.shared.records["updates"][0]
        positions, position = [], 0
        while (gap := max(math.ceil(_EARLY_GROWTH * (learnt + position)), _LEAST_GAP)) < window:
            position += gap
            positions.append(position)
        return positions

    def visit_notes(self) -> VisitNotes | None:
        return self.policy.visit_notes(self.shared.records[0], self.records.item)

    def notices(self) -> dict[str, int]:
        return self.policy.notices(self.shared.records[0])

    def fade_users(self, rows: np.ndarray, time: float) -> None:
        """Users fade only when they come, so a window's cost does not grow with the number stored."""
        if self.forgetting:
            self.forgetting.fade_users(self.users, rows, self.forgetting.clock_at(time))

    def run(
        self,
        rules: loop.Rules,
        events: loop.Columns,
        first: int,
        stop: int,
        sums: np.ndarray,
        outcomes: loop.Outcomes,
        given: Given | None = None,
        notes: np.ndarray = NO_NOTES,
    ) -> None:
        """`given` is what a fixed policy does on these events."""
        state = self._state()
        if given is not None:
            self._compiled(run_given)(state, rules, events, (first, stop), given, sums, outcomes)
        else:
            self._run_loop(state, rules, events, (first, stop), sums, outcomes, notes)

    def trial_scores(
        self,
        rules: loop.Rules,
        events: loop.Columns,
        user_rows: np.ndarray,
        item_rows: np.ndarray,
        features: np.ndarray,
    ) -> np.ndarray:
        """By event and candidate, from copies of these users, and of these items with these features."""
        shared = self.shared.records.copy()
        users, items = as_matrix(self.users)[user_rows], as_matrix(self.items.records)[item_rows]
        copies = {"users": users.view(self.records.user).ravel(), "items": items.view(self.records.item).ravel()}
        state = self._state()._replace(shared=shared, user_numbers=users, **copies)
        state.items["features"] = features
        self._origin.describe(state.items, shared)
        count = len(events.time)
        details, scores = np.empty((count, len(loop.DETAILS))), np.empty((count, events.largest_pool))
        outcomes = loop.Outcomes(np.empty(count, np.int32), np.empty(count), details, scores)
        self._run_loop(state, rules, events, (0, count), empty_sums(1, 1)[0], outcomes, NO_NOTES)
        return scores

    def _run_loop(
        self,
        state: loop.State,
        rules: loop.Rules,
        events: loop.Columns,
        rows: tuple[int, int],
        sums: np.ndarray,
        outcomes: loop.Outcomes,
        notes: np.ndarray,
    ) -> None:
        is_carousel = len(events.slot) > 0
        space = loop.Workspace(
            scores=np.empty(events.largest_pool + 2 * LANES),
            probe=np.empty(LANES, np.uint32),
            favourites=self._favourites,
            latest_favourite=np.zeros(1, np.int32),
            teaches=np.empty((rows[1] - rows[0]) * is_carousel, np.bool_),
            absences=self._absences(rules, events, slice(*rows)),
            notes=notes,
        )
        run = self._compiled(pages.run_pages if is_carousel else loop.run_events)
        try:
            run(state, rules, events, rows, space, sums, outcomes)
        except FloatingPointError:
            raise self.overflow_error() from None

    def _absences(self, rules: loop.Rules, events: loop.Columns, rows: slice) -> np.ndarray:
        """They are 0 unless each event is one update."""
        users = events.user[rows]
        absences = np.zeros(len(users), np.int64)
        learns_all = rules.learns and rules.learn_from_all and rules.learning_share == 1 and not rules.frozen
        if learns_all and not len(events.weight) and recalls(self.records.user):
            by_user = np.argsort(users, kind="stable")
            comes_again = np.diff(users[by_user]) == 0
            absences[by_user[:-1]] = (np.diff(by_user) - 1) * comes_again
        return absences

    def amend(self, rules: loop.Rules, events: loop.Columns, rows: np.ndarray, earlier: np.ndarray) -> None:
        """Teach these rows of some late rewards."""
        rewards = events.reward
        if self.forgetting:  # A rise counts only as much as its event still does.
            kept = self.forgetting.kept_since(events.time, self.shared.records["clock"][0])
            rewards = earlier + kept * (rewards - earlier)
        has_kernel = type(self.policy).amend is not Policy.amend
        teach = self._compiled(late.amend_events if has_kernel else late.amend_by_difference)
        teach(self._state(), rules, events, rows, earlier, rewards)

    def _state(self) -> loop.State:
        return loop.State(
            settings=self._settings,
            shared=self.shared.records,
            users=self.users,
            items=self.items.records,
            shared_journal=self.shared.journal,
            item_journal=self.items.journal,
            user_numbers=as_matrix(self.users),
            new_visitor=self._new_visitor,
            known=self._known,
        )

    def _compiled(self, template: Any) -> Any:
        if template not in self._loops:
            self._loops[template] = self._origin.compile(template)
        return self._loops[template]

    def overflow_error(self) -> BanditError:
        return BanditError(f"the state of {self.label} is no longer finite; scale its settings, features or rewards")

    def take_changes(self, time: float) -> ShardChanges:
        return ShardChanges(time, self.items.take_changes(), self.shared.take_changes())

    def merge(self, shards: Sequence[ShardChanges], segment: int) -> None:
        """Fade what was learnt before to the shards' time, if the policy forgets, and add their changes in full."""
        faded_rows = self._fade_items(middle_time([shard.time for shard in shards if not math.isnan(shard.time)]))
        changed_rows = self.items.merge([shard.items for shard in shards])
        clock = self.shared.records["clock"][0]
        shared_rows = self.shared.merge([shard.shared for shard in shards])
        self.shared.records["clock"] = clock  # The shards' copies have the old one.

        if len(faded_rows):
            changed_rows = np.union1d(changed_rows, faded_rows)
        if len(shared_rows) or len(faded_rows):
            # `fold_item` may add floats, whose order must not depend on how the items happen to be listed.
            order = np.argsort(self._item_keys[changed_rows])
            self._refresh_merged(self._settings, self.shared.records, self.items.records, changed_rows[order])
        self.items.settle(changed_rows)
        self.shared.settle(np.arange(1))
        self.item_changed_in[changed_rows] = segment

    def _fade_items(self, time: float) -> np.ndarray:
        """Return the rows of the items that changed."""
        if self.forgetting is None or math.isnan(time):
            return np.zeros(0, np.int64)
        clock = self.forgetting.clock_at(time)
        return self.forgetting.fade_items(self.shared.records, self.items.records, clock)
