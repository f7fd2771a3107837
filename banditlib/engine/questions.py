"""What a run asks of a log's extras, worked out on the driver; and what each task then derives from its events."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.config import Variant
from banditlib.core.breakdowns import Cut
from banditlib.core.events import Events
from banditlib.core.extras import KEPT, LISTED, OUTCOME, POSITION
from banditlib.core.profile import LAST_POSITION
from banditlib.engine.fixed import columns
from banditlib.engine.fixed.frames import FrameLayout
from banditlib.engine.fixed.given import Decider
from banditlib.engine.fixed.model import by_model
from banditlib.policies.fixed import FixedPolicy
from banditlib.readers.table.kept import slice_names


class Grouped(NamedTuple):
    """Some events as one cut sees them."""

    groups: np.ndarray  # Numbered through all cuts.
    rewards: np.ndarray
    is_outcome: bool


@dataclass(frozen=True)
class Questions:
    cuts: tuple[Cut, ...] = ()
    position: str | None = None  # The name of that column, in a carousel.
    columns: Mapping[str, str] = field(default_factory=dict)  # By label, the kept column that gives a fixed policy.
    frames: Mapping[str, FrameLayout] = field(default_factory=dict)  # By label, what a fixed policy's model is given.
    has_scores: bool = False
    has_candidates: bool = True
    list_separator: str | None = None

    def extras(self) -> frozenset[str]:
        """The keys of those that every event needs. Its file and line are read only to name a faulty one."""
        keys = {KEPT + cut.column for cut in self.cuts if cut.column}
        keys |= {OUTCOME + cut.outcome for cut in self.cuts if cut.outcome}
        keys |= {KEPT + name for name in self.columns.values()}
        keys |= {source.key for layout in self.frames.values() for source in layout.columns.values()}
        return frozenset(keys | {POSITION} | ({LISTED} if self.has_scores else set()))

    def decider(self, variant: Variant) -> Decider | None:
        """None for a policy that finds its own choices."""
        policy = variant.policy
        if not isinstance(policy, FixedPolicy):
            return None
        if policy.model is not None:
            layout = self.frames.get(variant.label)  # A live run has none until its first event.
            return layout and partial(by_model, variant.label, policy.loaded_model(), layout)
        column = self.columns[variant.label]
        if policy.scores:
            return partial(columns.by_score_column, column, self.list_separator, self.has_candidates)
        return partial(columns.by_choice if policy.choice else columns.by_probability, column)

    def grouped(self, events: Events) -> list[Grouped]:
        found = []
        first_group = 0
        for cut in self.cuts:
            rewards = events.extras[OUTCOME + cut.outcome].to_numpy() if cut.outcome else events.reward
            groups = self._groups(cut, first_group, events)
            found.append(Grouped(groups, np.require(rewards, np.float64, ["C", "W"]), cut.outcome is not None))
            first_group += cut.groups
        return found

    def _groups(self, cut: Cut, first_group: int, events: Events) -> np.ndarray:
        if cut.column is None:
            return np.full(len(events), first_group, np.uint32)
        if cut.column == self.position:
            return (first_group + np.minimum(events.extras[POSITION].to_numpy(), LAST_POSITION)).astype(np.uint32)
        column = columns.kept_column(events, cut.column)
        places = pc.index_in(slice_names(column.dictionary), pa.array(cut.values, pa.string()))
        groups = first_group + places.fill_null(len(cut.values) - 1).to_numpy()  # The last slice is the rest.
        return groups.astype(np.uint32).take(column.indices.to_numpy())
