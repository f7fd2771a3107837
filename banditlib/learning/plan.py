"""What the loop must know before it starts: of the run, of each segment, and of the questions asked of the log."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditlib.compiled.draws import text_key
from banditlib.config import Config, Variant
from banditlib.core.encoding import Centres, Encoding, Span
from banditlib.core.events import Events
from banditlib.core.extras import EARLIER, KEPT, LISTED, OUTCOME, POSITION, UNPINNED, WEIGHT
from banditlib.core.profile import LAST_POSITION, Attention, Cut
from banditlib.core.times import DAY
from banditlib.formats.table.kept import slice_names
from banditlib.learning.fixed import columns
from banditlib.learning.fixed.given import Decider
from banditlib.learning.fixed.model import FrameLayout, by_model
from banditlib.learning.loop import Rules
from banditlib.policies.base import Shape
from banditlib.policies.fixed import FixedPolicy

_NEVER = -(2**63)
_STRETCHES = 40  # Of the log so far.
_EVENTS_FOR_EFFECTS = 10_000  # Smaller segments measure them only now and then.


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
        keys |= {EARLIER, *(EARLIER + key for key in keys if key.startswith(OUTCOME))}
        keys |= {KEPT + name for name in self.columns.values()}
        keys |= {source.key for layout in self.frames.values() for source in layout.columns.values()}
        return frozenset(keys | {POSITION, UNPINNED, WEIGHT} | ({LISTED} if self.has_scores else set()))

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


class Segment(NamedTuple):
    number: int
    events: int
    first_time: int
    min_propensity: float
    max_propensity: float
    last_time: int = 0
    late_rewards: int = 0
    events_before: int = 0  # In the run.
    positions: tuple[Attention, ...] = ()  # In a carousel, as the log up to here shows them.

    @property
    def nearly_uniform(self) -> bool:
        """True for uniform logging over pools of much the same size, such as Yahoo's 19 to 25."""
        return self.max_propensity <= 2 * self.min_propensity


@dataclass(frozen=True)
class Plan:
    config: Config
    item_features: int
    user_features: int
    first_segment: Segment  # Of the whole run, so that a resumed run decides as an unbroken one.
    score_all: bool = False
    questions: Questions = field(default_factory=Questions)
    has_user_ids: bool = False  # Otherwise users are clusters, and each visit is another person's.
    features: tuple[Span, ...] = ()  # Those whose effects are measured.
    centres: Centres = ()  # Some of the clusters', for the same purpose.
    candidate_features: int = 0

    @classmethod
    def of(cls, config: Config, encoding: Encoding, first_segment: Segment) -> "Plan":
        """One that asks no questions."""
        widths = encoding.item_features, encoding.user_features
        return cls(config, *widths, first_segment, candidate_features=encoding.candidate_features)

    @property
    def frozen(self) -> bool:
        return self.config.item_updates == "frozen"

    @property
    def shape(self) -> Shape:
        return self.config.shape(self.item_features, self.user_features, self.candidate_features)

    @property
    def doubly_robust(self) -> bool:
        chosen = True if self.config.reward_model == "context" else self.config.doubly_robust
        return not self.first_segment.nearly_uniform if chosen is None else chosen

    def periods(self, segment: Segment) -> int:
        """Those of its events. Late rewards get further ones."""
        return -(-segment.events // self.config.metric_period)

    def late_periods(self, segment: Segment) -> int:
        return -(-segment.late_rewards // self.config.metric_period)

    def stretches(self, segment: Segment) -> int:
        """Its periods are divided into so many, each of which has sums by group of users."""
        share = segment.events / max(segment.events_before + segment.events, 1)
        return max(min(math.ceil(_STRETCHES * share), self.periods(segment)), 1)

    def stretch_of(self, segment: Segment, positions: np.ndarray) -> np.ndarray:
        """The `positions` rise."""
        count = self.stretches(segment)
        first_periods = -(-np.arange(1, count) * self.periods(segment) // count)
        starts = np.searchsorted(positions, first_periods * self.config.metric_period)
        return np.arange(count, dtype=np.uint32).repeat(np.diff(starts, prepend=0, append=len(positions)))

    def measures_effects(self, segment: Segment) -> bool:
        is_due = segment.events >= _EVENTS_FOR_EFFECTS or segment.number < 8 or segment.number % 16 == 0
        return is_due and bool(self.features and segment.events)

    def rules(self, policy_key: int, segment: Segment) -> Rules:
        config = self.config
        pretraining = round(config.pretrain_days * DAY)
        return Rules(
            policy_key=policy_key,
            traffic_key=text_key("traffic", config.seed[0]),
            segment=segment.number,
            metric_period=config.metric_period,
            learning_share=config.learning_share,
            teach_until=self.first_segment.first_time + pretraining if pretraining else _NEVER,
            kappa=max(segment.min_propensity, config.rejection_floor),
            learn_from_kept=config.learn_from == "rejection"
            or (config.learn_from == "auto" and not segment.nearly_uniform),
            learn_from_all=config.learn_from == "all",
            doubly_robust=self.doubly_robust,
            frozen=self.frozen,
            score_all=self.score_all,
            learns=True,
        )
