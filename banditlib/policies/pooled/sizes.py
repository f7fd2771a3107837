"""How large each part of the model is, and the records that hold them."""

from typing import NamedTuple

from banditlib.compiled.tiles import tiled_size
from banditlib.compiled.vectors import padded
from banditlib.policies.base import Fields, Layout
from banditlib.policies.pooled.change import STRETCHES
from banditlib.policies.pooled.history import FOLDS
from banditlib.policies.pooled.level import MEMORIES
from banditlib.policies.pooled.penalties import KINDS
from banditlib.policies.pooled.rewards import OCTAVES, ZERO_WITNESSES

KNOTS = 12  # Of each curve. A multiple of the lanes.
_PAIRED_COMPONENTS, _MOST_PAIRS = 16, 8_192
_MOST_OWN_OFFERS = 512  # Users have no weights on wider candidate features.


class Sizes(NamedTuple):
    hidden: int
    item_features: int
    item_components: int
    context: int  # 0 if visits have no features.
    context_components: int
    landmarks: int
    curves: int
    full_width: bool
    memory: int
    offers: int = 0  # A candidate's own features. A multiple of the lanes.

    @property
    def summary(self) -> int:
        """The length of x: a constant and the item's components."""
        return 1 + self.item_components

    @property
    def item_rest(self) -> int:
        """The shared weights on item features, if the components leave some out."""
        return self.item_features if self.item_features > max(self.item_components, 1) else 0

    @property
    def context_rest(self) -> int:
        """Each item's weights on what the components leave of the context."""
        return self.context if self.full_width and self.context > self.context_components else 0

    @property
    def user_side(self) -> int:
        return padded(self.summary + self.hidden)

    @property
    def item_side(self) -> int:
        return padded(1 + self.context_components + self.landmarks)

    @property
    def details(self) -> int:
        return padded(self.context_rest) + self.curves * KNOTS

    @property
    def offer_rows(self) -> int:
        """A candidate's features have weights alone, and together with each of the context's first components."""
        return 1 + min(self.context_components, _PAIRED_COMPONENTS, _MOST_PAIRS // max(self.offers, 1))

    @property
    def own_offers(self) -> int:
        return self.offers if self.offers <= _MOST_OWN_OFFERS else 0

    @property
    def shared_weights(self) -> int:
        return (1 + self.context_components) * self.summary + self.item_rest


def layout_of(sizes: Sizes) -> Layout:
    tastes = padded(sizes.hidden - 1)
    return Layout(
        user={
            **dict.fromkeys(("fresh_until", "generation", "feature_changes", "length"), ()),
            **dict.fromkeys(("deviation", "doubt"), (sizes.user_side,)),
            **dict.fromkeys(("recalled", "counts", "residuals"), (max(sizes.memory, 1),)),
            **dict.fromkeys(("fold_salt", "taught_at", "taught_penalty"), ()),
            "taught": (FOLDS, sizes.user_side),
            "shared_weights": (sizes.summary,),
            **_sums(sizes.user_side),
            **dict.fromkeys(("offer_gram", "offer_moment"), (sizes.own_offers,)),
        },
        item={
            **dict.fromkeys(("key", "generation", "feature_change"), ()),  # The number of its latest, among all.
            "summary_shift": (sizes.summary,),
            "hidden": (sizes.hidden,),
            "summary": (sizes.summary,),
            **dict.fromkeys(("feature_scale", "held_variance", "inverted_at"), ()),
            **dict.fromkeys(("share", "usual", "change_doubt", "level", "played_at", "closed", "floor"), ()),
            "ends": (STRETCHES,),
            "weights": (sizes.item_side,),
            "inverse": (tiled_size(sizes.item_side),),
            "penalty": (sizes.item_side,),
            "start": (tastes,),
        },
        item_sums={
            **_sums(sizes.item_side),
            **dict.fromkeys(("detail_gram", "detail_moment"), (sizes.details,)),
            "taste_moment": (tastes,),
            "taste_gram": (tiled_size(tastes),),
            **dict.fromkeys(("plays", "exposures", "heights"), (STRETCHES,)),
            "squared_errors": (),
        },
        shared={
            **dict.fromkeys(("noise", "merged_at", "generation", "feature_changes", "level"), ()),
            **dict.fromkeys(("level_seen", "level_expected", "level_excused", "level_noise"), (len(MEMORIES),)),
            **dict.fromkeys(("fall", "fell_at", "due_since_fall", "seen_since_fall", "late_since_fall"), ()),
            **dict.fromkeys(("penalty", "log_penalty", "log_spread"), (KINDS,)),
            "weights": (sizes.shared_weights,),
            "weight_kinds": (sizes.shared_weights,),
            "user_kinds": (sizes.user_side,),
            "item_kinds": (sizes.item_side,),
            "offer": (sizes.offers,),  # Only its shape is used.
            **_calibration(sizes),
        },
        shared_sums={
            **dict.fromkeys(("late_count", "noise_sum", "size_sum", "clipped", "height_sum", "late_sum"), ()),
            **dict.fromkeys(("offer_gram", "offer_moment"), (sizes.offer_rows, sizes.offers)),
            **dict.fromkeys(("penalty_gram", "penalty_moment"), (KINDS,)),
            **dict.fromkeys(("gram", "moment"), (sizes.shared_weights,)),
            "octaves": (OCTAVES,),
        },
    )


def _sums(side: int) -> Fields:
    return {"moment": (side,), "gram": (tiled_size(side),)}


def _calibration(sizes: Sizes) -> Fields:
    """What is fitted to a sample of events."""
    components = sizes.context_components
    return {
        **dict.fromkeys(("fitted", "item_scale", "rest_scale", "curve_count"), ()),
        **dict.fromkeys(("zero", "zero_evidence", "unit", "unit_evidence", "kept_count", "floor"), ()),
        "kept_rewards": (ZERO_WITNESSES,),
        "item_mean": (sizes.item_features,),
        "item_axes": (sizes.item_components, sizes.item_features),
        "context_mean": (sizes.context,),
        "context_axes": (components, sizes.context),
        "context_scales": (components,),
        "landmarks": (components, sizes.landmarks),
        "landmark_squares": (sizes.landmarks,),
        "whitening": (sizes.landmarks, sizes.landmarks),
        "curve_columns": (sizes.curves,),
        "knots": (sizes.curves, KNOTS),
        "knot_means": (sizes.curves, KNOTS),
    }
