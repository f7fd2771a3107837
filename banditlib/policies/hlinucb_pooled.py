"""The default policy: hLinUCB with the visit's context and with learnt priors.

docs/reference/pooled.md gives the method.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat
from threadpoolctl import threadpool_limits

from banditlib.compiled.draws import normals
from banditlib.compiled.tiles import as_square
from banditlib.core.carrying import Revision
from banditlib.core.notices import Code
from banditlib.policies.base import Layout, Model, Policy, Sample, Shape, UserRestater, VisitNotes
from banditlib.policies.pooled import bases, change, common, learning, restating, rewards, scoring, visit
from banditlib.policies.pooled import penalties as kinds
from banditlib.policies.pooled import users as user_side
from banditlib.policies.pooled.sizes import Sizes, layout_of

_SIZED_SETTINGS = ("context_components", "landmarks", "curves", "full_width")
_FEW_ITEMS = 16
_SMALL_CATALOGUE = 256  # Each time that the items are four times more, the context's parts are halved,
_MAX_HALVINGS = 3  # up to this many times.
_MAX_REST_WEIGHTS = 10_000_000  # Of all items together.
_MAX_BASIS_VALUES = 65_536  # Every commit stores the shared record, so very wide features get fewer components.
_MAX_LISTED_FEATURES = 256  # For wider items the column `theta` has the weights on their components.


class PooledHLinUCB(Policy):
    """Models r = βᵀφ + (x, v)ᵀδ + m, for an item (x, v, β), a user (δ, m) and the features φ of a visit."""

    name: ClassVar[str] = "hlinucb-pooled"
    uses_context: ClassVar[bool] = True
    can_forget: ClassVar[bool] = True
    spreads: ClassVar[bool] = True

    hidden: int = Field(11, ge=1, le=64)
    """The most hidden features of an item. The first is its bias."""
    alpha: NonNegativeFloat = 0.9
    """The exploration bonus, in standard deviations of the prediction."""
    item_components: int = Field(24, ge=1, le=200)
    """Principal components of the item features, on which each user has weights."""
    memory: int = Field(64, ge=0, le=1_024)
    """The slots of a user's history. One is kept free for their next item."""
    early_merges: bool = True
    """Shards also merge within a [window](policies.md#what-sharding-changes), whenever the events since the last merge
    reach a quarter of all that came before, and at least 16. Earlier segments count by their updates."""
    context_components: int | None = Field(None, ge=1, le=128)
    """Principal components of the context. By size."""
    landmarks: int | None = Field(None, ge=0, le=192)
    """Number of typical contexts. Closeness to them models interactions and other effects that are not linear. By
    size."""
    curves: int | None = Field(None, ge=0, le=512)
    """The most context features that each get a piecewise linear effect, for ranges such as the hour. By size."""
    full_width: bool | None = None
    """Whether each item also has weights on the part of the context that the components leave out. By size."""
    user_spread: PositiveFloat = 0.2
    """First guess at the standard deviation (s.d.) of a user's own weights, as a share of the mean absolute reward."""
    bias_spread: PositiveFloat = 0.5
    """As `user_spread`, for an item's bias."""
    shared_spread: PositiveFloat = 0.35
    """As `user_spread`, for the shared weights."""
    context_spread: PositiveFloat = 0.6
    """As `user_spread`, for an item's weights on the context."""
    memory_spread: PositiveFloat = 0.1
    """As `user_spread`, for a user's weight for one item."""
    stiffness: PositiveFloat = 0.25
    """Precision of the prior that holds the logarithm of each learnt penalty to its first guess."""
    trait_spread: PositiveFloat = 0.3
    """The widest prior s.d. of each of a user's hidden weights."""
    taste_spread: PositiveFloat = 0.2
    """The widest prior s.d. of what one hidden feature adds to a reward, as a share of the noise's."""
    start_scale: NonNegativeFloat = 0.1
    """S.d. of the seeded noise from which hidden features start, as a share of their prior's."""

    score: ClassVar[Any] = staticmethod(scoring.score)
    probe: ClassVar[Any] = staticmethod(scoring.probe)
    update: ClassVar[Any] = staticmethod(learning.update)
    amend: ClassVar[Any] = staticmethod(learning.amend)
    recall_user: ClassVar[Any] = staticmethod(user_side.recall_user)
    revise: ClassVar[Any] = staticmethod(learning.revise)
    fold_item: ClassVar[Any] = staticmethod(learning.fold_item)
    refresh_shared: ClassVar[Any] = staticmethod(learning.refresh_shared)
    forget_user: ClassVar[Any] = staticmethod(learning.forget_user)
    forget_item: ClassVar[Any] = staticmethod(learning.forget_item)
    forget_shared: ClassVar[Any] = staticmethod(learning.forget_shared)

    @classmethod
    def inherited(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """All of them, so that a run goes on as it began though a default has changed."""
        return {name: stored[name] for name in cls.model_fields if name in stored}

    def sized(self, shape: Shape, item_count: int) -> dict[str, Any]:
        """Each item's record grows with the square of the context's parts, and among many items each has few events."""
        halvings = math.ceil(math.log(max(item_count / _SMALL_CATALOGUE, 1.0), 4))
        share = 2 ** min(halvings, _MAX_HALVINGS)
        return {
            "context_components": 32 // share,
            "landmarks": min(_landmarks(shape.user_features, item_count), 64 // share),
            "curves": 64 // share,
            "full_width": item_count * shape.user_features <= _MAX_REST_WEIGHTS,
        }

    def sizes(self, shape: Shape) -> Sizes:
        chosen = self.sized(shape, item_count=_FEW_ITEMS) | self.model_dump(
            include=set(_SIZED_SETTINGS), exclude_none=True
        )
        # One feature is the constant.
        context, described = (width if width > 1 else 0 for width in (shape.user_features, shape.item_features))
        components = _components(chosen["context_components"], context)
        return Sizes(
            hidden=self.hidden,
            item_features=shape.item_features,
            item_components=_components(self.item_components, described),
            context=context,
            context_components=components,
            landmarks=chosen["landmarks"] if components else 0,
            curves=min(chosen["curves"], context),
            full_width=chosen["full_width"],
            memory=self.memory,
            offers=shape.candidate_features,
        )

    def layout(self, shape: Shape) -> Layout:
        return layout_of(self.sizes(shape))

    def constants(self, shape: Shape) -> dict[str, float]:
        return self.model_dump(include={"alpha", "stiffness", "trait_spread", "taste_spread"}) | {
            "merged": shape.merged
        }

    def merges_early(self) -> bool:
        return self.early_merges

    def notices(self, shared: np.void) -> dict[str, int]:
        return {Code.CLIPPED_REWARD: int(shared["clipped"])}

    def start_users(self, users: np.ndarray, keys: np.ndarray) -> None:
        users["fold_salt"] = keys % 2**52  # Exact as a float.
        users["taught_penalty"] = 1.0

    def start_items(self, items: np.ndarray, keys: np.ndarray) -> None:
        items["start"][:, : self.hidden - 1] = self.start_scale * normals(keys, self.hidden - 1)
        items["summary"][:, 0] = items["share"] = 1.0

    def start_shared(self, shared: np.ndarray, keys: np.ndarray) -> None:
        shared["noise"] = shared["unit"] = shared["penalty"] = 1.0
        shared["merged_at"] = -1.0
        shared["log_spread"] = np.log(self._spreads())
        kinds.assign_kinds(shared[0], self.hidden)

    def visit_notes(self, shared: np.void, item_type: np.dtype) -> VisitNotes | None:
        """u, and then the details."""
        if not len(shared["context_mean"]):
            return None
        size = item_type["weights"].shape[0] + item_type["detail_gram"].shape[0]
        return VisitNotes(size, tuple(shared[name].tobytes() for name in visit.FITTED_FIELDS))

    def clear_hidden(self, items: np.ndarray) -> None:
        items["hidden"][:, 1:] = 0.0  # The first is the item's bias, which is the same for all users.

    def taste_vectors(self, shared: np.void, items: np.ndarray) -> np.ndarray:
        """Each part is scaled by how much users' weights on it differ."""
        on_features = items["summary"][:, 1:] / math.sqrt(shared["penalty"][kinds.USER_OBSERVED])
        on_hidden = items["hidden"][:, 1:] / math.sqrt(shared["penalty"][kinds.USER_HIDDEN])
        is_taught = items["taste_gram"].any(axis=tuple(range(1, items["taste_gram"].ndim)))
        on_hidden[~is_taught] = 0.0  # They are still the seeded noise of their start.
        return np.hstack([on_features, on_hidden])

    def wants_sample(self, shared: np.void) -> bool:
        return rewards.lacks_scale(shared)

    def calibrate(self, shared: np.void, shape: Shape, sample: Sample) -> None:
        if not shared["fitted"]:
            shared["fitted"] = 1.0
            sizes = self.sizes(shape)
            with threadpool_limits(1):  # With more threads the rounding depends on the number of cores.
                bases.fit_item_basis(shared, sizes, sample.item_features)
                if sizes.context:
                    bases.fit_context_basis(shared, sizes, sample.contexts)
        rewards.fit_scale(shared, sample.rewards)

    def restate(self, revision: Revision, old: Model, new: Model) -> UserRestater:
        with threadpool_limits(1):
            return restating.restate(revision, old, new, self.sizes(old.shape), self.sizes(new.shape))

    def describe_items(self, shared: np.void, items: np.ndarray) -> None:
        bases.summarise_items(shared, items)
        change.restate_heights(shared, items)

    def user_weights(self, shared: np.void, users: np.ndarray) -> np.ndarray:
        """In the unit of the rewards, on an item's own features and then its hidden ones."""
        summary = users["shared_weights"].shape[1]
        observed = shared["unit"] * (users["shared_weights"] + users["deviation"][:, :summary])
        hidden = shared["unit"] * (np.eye(1, self.hidden) + users["deviation"][:, summary : summary + self.hidden])
        axes = shared["item_axes"]
        if axes.shape[1] > _MAX_LISTED_FEATURES:
            return np.hstack([observed[:, 1:], hidden])
        on_features = np.zeros((len(users), axes.shape[1]))
        for weights, axis in zip(observed.T[1:], axes, strict=True):  # BLAS would round by the size of the batch.
            on_features += np.outer(weights, axis)
        return np.hstack([on_features, hidden])

    def refold_item(self, shared: np.void, item: np.void, features: np.ndarray) -> None:
        """Restate past rewards for the new features. Or else the item's own weights would cancel the change."""
        changed = np.array([item], item.dtype)
        changed["features"] = features
        self.describe_items(shared, changed)
        shift = common.prior_of(shared, changed[0]) - common.prior_of(shared, item)
        item["moment"] += (as_square(item["gram"], len(shift)) * shift).sum(axis=1)

        # Users restate their own histories when they next come.
        shared["feature_changes"] += 1
        item["feature_change"] = shared["feature_changes"]
        item["summary_shift"] = changed["summary"][0] - item["summary"]

    def _spreads(self) -> list[float]:
        """By kind of weight."""
        spreads = {
            kinds.USER_BIAS: self.user_spread / 2,
            kinds.USER_OBSERVED: self.user_spread,
            kinds.MEMORY: self.memory_spread,
            kinds.SHARED_ITEM: self.shared_spread,
            kinds.SHARED_CONTEXT: self.shared_spread,
            kinds.SHARED_PAIR: self.shared_spread / 2,
            kinds.SHARED_REST: self.shared_spread / 2,
            kinds.LINEAR: self.context_spread,
            kinds.LANDMARK: self.context_spread,
            kinds.REST: self.context_spread,
            kinds.CURVE: self.context_spread / 3,
            kinds.BIAS: self.bias_spread,
            kinds.OFFER: self.shared_spread,
            kinds.OFFER_PAIR: self.shared_spread / 2,
            kinds.OFFER_USER: self.user_spread / 2,
        }
        return [spreads.get(kind, 1.0) for kind in range(kinds.KINDS)]


def _landmarks(width: int, item_count: int) -> int:
    """Few items divide the contexts into few regions. With many, a narrow context is not worth a slow score."""
    if width == 1 or not item_count:  # Features and items may come later.
        return 64
    if item_count <= _FEW_ITEMS:
        return max(16 * item_count, 32)
    return max(5 * (width - 3), 15)


def _components(wanted: int, width: int) -> int:
    return min(wanted, width, _MAX_BASIS_VALUES // max(width, 1))
