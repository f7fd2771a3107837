"""The default policy's state as format versions 1 to 4 stored it, restated in today's records.

Those versions had two *editions* of the policy. A reader for each gives what it believed, in today's terms. The sums
are then set so that solving them gives those weights again.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from banditlib.compiled.tiles import as_square, as_tiles
from banditlib.config import Variant
from banditlib.core.events import Items
from banditlib.core.markers import Fingerprint
from banditlib.learning.loop import refresh_merged
from banditlib.learning.origin import Origin
from banditlib.learning.records import ENGINE_FIELDS
from banditlib.policies.base import Shape
from banditlib.policies.hlinucb_pooled import PooledHLinUCB
from banditlib.policies.pooled import bases, common, rewards
from banditlib.policies.pooled import penalties as kinds
from banditlib.policies.pooled.sizes import Sizes

# Format version 1 stored no fingerprints. f counts item features, c user features, h hidden features, and z is f + h.
_COUNTS = "updates evidence model_count model_sum"
_FIRST_LAYOUT = {
    "user": f"{_COUNTS} clock events logged_reward matched clicks match_weight match_weight_reward "
    "theta[{z}] inverse[{z},{z}] gram[{z},{z}] moment[{z}] start[{h}] penalty[2]",
    "item": _COUNTS + " features[{f}] hidden[{h}] inverse[{h},{h}] gram[{h},{h}] moment[{h}]",
    "shared": _COUNTS + " clock noise level penalty[4] weights[{h},{f}] weights_penalty merged_at inverse[{f},{f}] "
    "projection[{c},{h}] late_count noise_sum size_sum level_gram level_moment penalty_gram[4] penalty_moment[4] "
    "gram[{f},{f}] moment[{h},{f}] context_sum[{c}] context_squares[{c}]",
}
# Edition 2 numbered the kinds of weight from USER_BIAS to BIAS in today's order, from this number on.
_SECOND_USER_BIAS = 2


class _ItemBeliefs(NamedTuple):
    """A row for each item."""

    weights: np.ndarray  # On u, beyond the prior mean.
    gram: np.ndarray  # Of u.
    hidden: np.ndarray  # After the bias.
    hidden_gram: np.ndarray


class _UserMap(NamedTuple):
    """How an edition's z = (x, v) and its weights become today's."""

    of_weights: np.ndarray
    of_features: np.ndarray


@dataclass(frozen=True)
class Conversion:
    """Of one policy's state at one commit. It holds no compiled code, so a task can be sent it."""

    variant: Variant
    shape: Shape
    shared: bytes
    items: dict[str, bytes]
    stored_user: np.dtype
    user_map: _UserMap
    remembered: Mapping[float, tuple[float, np.ndarray]]  # By edition 2's key of an item, its key and its z today.

    def users(self, ids: pa.Array, stored: bytes) -> np.ndarray:
        old = np.frombuffer(stored, self.stored_user)
        origin = Origin(self.variant, self.shape)
        shared = np.frombuffer(self.shared, origin.records.shared)[0]
        users = origin.users(ids)
        _copy(users, old, ENGINE_FIELDS)

        deviation, gram = _own_weights(old)
        to_weights, to_features = self.user_map
        users["deviation"] = deviation = np.einsum("ij,nj->ni", to_weights, deviation)
        gram = np.einsum("ij,njk->nik", to_features, np.einsum("njk,lk->njl", gram, to_features))
        penalty = shared["penalty"][shared["user_kinds"].astype(int)]
        users["gram"] = as_tiles(gram)
        users["moment"] = _times(gram, deviation) + penalty * deviation
        users["shared_weights"] = shared["weights"][: users["shared_weights"].shape[1]]
        if "memory_key" in (old.dtype.names or ()):
            for user, own in zip(users, old, strict=True):
                self._restate_memory(user, own, shared["penalty"][kinds.MEMORY])
        return users

    def _restate_memory(self, user: np.void, old: np.void, penalty: float) -> None:
        """Each remembered item becomes an entry that gives the same m, and whose pull on δ is taken out of b."""
        oldest_first = np.roll(np.arange(len(old["memory_key"])), -int(old["memory_next"]))
        slots = [slot for slot in oldest_first if old["memory_key"][slot] in self.remembered]
        room = len(user["recalled"]) - 1
        for entry, slot in enumerate(slots[max(len(slots) - room, 0) :]):
            key, z = self.remembered[old["memory_key"][slot]]
            count, moment = old["memory_gram"][slot], old["memory_moment"][slot]
            user["recalled"][entry] = key
            user["counts"][entry] = count
            user["residuals"][entry] = moment + count * (z * user["deviation"]).sum()
            user["moment"] -= penalty * moment / (count + penalty) * z
            user["length"] += 1


def convert(
    variant: Variant, shape: Shape, edition: int, layout: Fingerprint | None, shared: bytes, items: Mapping[str, bytes]
) -> Conversion:
    """`shared` and `items` are as they were stored."""
    policy = variant.policy
    assert isinstance(policy, PooledHLinUCB)
    origin, sizes = Origin(variant, shape), policy.sizes(shape)
    types = _record_types(layout, shape, policy.hidden)
    ids = sorted(items)
    old_shared = np.frombuffer(shared, types["shared"])[0]
    old_items = np.frombuffer(b"".join(items[id_] for id_ in ids), types["item"])

    new_shared = origin.shared()
    new_items = origin.items(Items(pa.array(ids, pa.string()), old_items["features"]))
    _copy(new_shared, old_shared, ENGINE_FIELDS)
    _copy(new_items, old_items, ENGINE_FIELDS)

    def solve(item_rows: np.ndarray) -> None:
        new_shared["merged_at"] = -1.0
        origin.compile(refresh_merged)(origin.settings, new_shared, new_items, item_rows)

    parts = sizes, old_shared, old_items, new_shared[0], new_items
    if edition == 2:
        beliefs, user_map = _read_second(*parts, lambda: solve(np.arange(0)))
    elif old_shared["updates"] and len(ids):
        beliefs, user_map = _read_first(*parts, lambda: solve(np.arange(0)), policy.trait_spread)
    else:  # Nothing was learnt, so the next events can calibrate it.
        beliefs, user_map = None, _UserMap(*np.zeros((2, sizes.user_side, shape.item_features + sizes.hidden)))
    if beliefs:
        new_shared["floor"] = _lowest_reward(new_shared[0], new_items, beliefs)
        _set_sums(new_shared[0], new_items, beliefs)
        solve(np.arange(len(ids)))

    z = _padded(np.hstack([new_items["summary"], new_items["hidden"]]), sizes.user_side)
    old_keys = old_items["key"].tolist() if edition == 2 else []
    remembered = dict(zip(old_keys, zip(new_items["key"].tolist(), z, strict=True), strict=False))
    by_id = {id_: record.tobytes() for id_, record in zip(ids, new_items, strict=True)}
    return Conversion(variant, shape, new_shared.tobytes(), by_id, types["user"], user_map, remembered)


def _read_second(
    sizes: Sizes, old_shared: np.void, old: np.ndarray, shared: np.void, items: np.ndarray, solve: Callable[[], None]
) -> tuple[_ItemBeliefs, _UserMap]:
    """It had today's calibration. An item solved its hidden features together with its weights on the context."""
    by_kind = {"penalty", "log_penalty", "log_spread", "penalty_gram", "penalty_moment"}
    numbered = {"weight_kinds", "user_kinds", "item_kinds"}
    of_weights = {"weights", "gram", "moment", "item_axes"}
    _copy(shared, old_shared, set(shared.dtype.names or ()) - by_kind - numbered - of_weights)
    for name in ("penalty_gram", "penalty_moment"):
        count = kinds.BIAS + 1 - kinds.USER_BIAS
        shared[name][kinds.USER_BIAS : kinds.BIAS + 1] = old_shared[name][_SECOND_USER_BIAS:][:count]
    shared["item_axes"] = old_shared["item_axes"][: sizes.item_components]

    # It gave items without features one component, which was always zero.
    old_summary = old["summary"].shape[1]
    for name in ("gram", "moment"):
        matrix, rest = np.split(old_shared[name], [(1 + sizes.context_components) * old_summary])
        shared[name] = np.append(matrix.reshape(-1, old_summary)[:, : sizes.summary], rest)
    solve()
    bases.summarise_items(shared, items)
    _copy(items, old, {"detail_gram", "detail_moment"})

    gram = as_square(old["gram"], old["weights"].shape[1])
    in_u = np.append(0, sizes.hidden + np.arange(sizes.context_components + sizes.landmarks))
    in_v = np.arange(1, sizes.hidden)
    beliefs = _ItemBeliefs(old["weights"][:, in_u], _block(gram, in_u), old["hidden"][:, 1:], _block(gram, in_v))
    in_z = np.append(np.arange(sizes.summary), old_summary + np.arange(sizes.hidden))
    chosen = _padded(np.eye(old_summary + sizes.hidden)[:, in_z], sizes.user_side).T
    return beliefs, _UserMap(chosen, chosen)


def _read_first(
    sizes: Sizes,
    old_shared: np.void,
    old: np.ndarray,
    shared: np.void,
    items: np.ndarray,
    solve: Callable[[], None],
    trait_spread: float,
) -> tuple[_ItemBeliefs, _UserMap]:
    """It predicted μ + (f, v)ᵀθ for features f. θ had the prior mean (Wᵀt, t), with t = (1, projected context)."""
    _copy(shared, old_shared, {"late_count", "noise_sum", "size_sum"})
    shared["fitted"], shared["zero_evidence"], shared["unit_evidence"] = 1, rewards.ZERO_WITNESSES, rewards.WITNESSES
    features = old["features"]
    shared["item_mean"] = features.mean(axis=0)
    bases.fit_item_basis(shared, sizes, features)
    bases.summarise_items(shared, items)
    to_traits = _context_as_traits(sizes, old_shared, shared)  # t = to_traits · u
    on_x = np.vstack([shared["item_mean"], np.linalg.pinv(shared["item_axes"]).T])  # From weights on f.

    weights = to_traits.T @ old_shared["weights"] @ on_x.T
    weights[0, 0] += old_shared["level"]
    solve()
    # Each item that has learnt tells of W as much as its prior lets it.
    information = shared["penalty"][kinds.BIAS] * (items["summary"][old["updates"] > 0] ** 2).sum(axis=0)
    gram = np.tile(information, len(weights))
    shared["gram"][: gram.size] = gram
    penalty = shared["penalty"][shared["weight_kinds"].astype(int)]
    shared["moment"][: gram.size] = (gram + penalty[: gram.size]) * weights.ravel()
    solve()

    to_u = np.linalg.pinv(to_traits)
    hidden_gram = trait_spread**2 * old["gram"][:, 1:, 1:]
    beliefs = _ItemBeliefs(old["hidden"] @ to_traits, to_u @ old["gram"] @ to_u.T, old["hidden"][:, 1:], hidden_gram)
    to_x = np.linalg.lstsq(features, items["summary"])[0].T
    return beliefs, _UserMap(*(_beside_identity(matrix, sizes) for matrix in (on_x, to_x)))


def _context_as_traits(sizes: Sizes, old_shared: np.void, shared: np.void) -> np.ndarray:
    """Make the components span the traits, and return the matrix from (1, components) to them."""
    count = sizes.context_components
    to_traits = np.zeros((sizes.hidden, 1 + count))
    to_traits[0, 0] = 1.0
    if count:
        shared["context_mean"] = mean = old_shared["context_sum"] / old_shared["updates"]
        variance = old_shared["context_squares"] / old_shared["updates"] - mean**2
        spread = np.sqrt(np.where(variance > 1e-9 * mean**2, variance, np.inf))
        directions, lengths, axes = np.linalg.svd(old_shared["projection"].T / spread, full_matrices=False)
        shared["context_axes"] = axes[:count]
        shared["context_scales"] = lengths[:count] / np.sqrt(count)
        to_traits[1:, 1:] = np.sqrt(count) * directions[1:, :count]
    return to_traits


def _lowest_reward(shared: np.void, items: np.ndarray, beliefs: _ItemBeliefs) -> float:
    """It was not stored. Unless some item's mean is clearly below zero, rewards are taken not to be either."""
    means = [common.prior_of(shared, item)[0] for item in items] + beliefs.weights[:, 0]
    return -rewards.ALWAYS_BELIEVED if means.min(initial=0.0) < -0.05 else 0.0


def _set_sums(shared: np.void, items: np.ndarray, beliefs: _ItemBeliefs) -> None:
    """b = G·(prior + weights) + Λ·weights"""
    side, hidden_side = items["moment"].shape[1], items["taste_moment"].shape[1]
    weights, gram = _padded(beliefs.weights, side), _padded_square(beliefs.gram, side)
    priors = np.reshape([common.prior_of(shared, item) for item in items], weights.shape)
    items["gram"] = as_tiles(gram)
    items["moment"] = _times(gram, priors + weights) + shared["penalty"][shared["item_kinds"].astype(int)] * weights

    # All plays so far become one stretch.
    items["plays"][:, 0] = items["exposures"][:, 0] = items["evidence"]
    items["heights"][:, 0] = items["evidence"] * (priors[:, 0] + weights[:, 0] - shared["floor"]).clip(min=0.0)
    items["floor"] = shared["floor"]
    items["squared_errors"] = items["evidence"] * shared["noise"]
    shared["height_sum"] = items["heights"].sum()

    hidden, gram = _padded(beliefs.hidden, hidden_side), _padded_square(beliefs.hidden_gram, hidden_side)
    items["taste_gram"] = as_tiles(gram)
    items["taste_moment"] = _times(gram, hidden) + shared["penalty"][kinds.TASTE] * hidden


def _own_weights(users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """θ beyond what anyone was expected to have when the user last came, and its gram. θ − prior = (b − Gθ)/λ."""
    theta, start = users["theta"], users["start"]
    size, hidden = theta.shape[1], start.shape[1]
    if users["gram"].ndim == 3:  # Edition 1.
        gram, penalty = users["gram"], np.repeat(users["penalty"], [size - hidden, hidden], axis=1)
    else:
        gram, penalty = as_square(users["gram"], users["moment"].shape[1])[:, :size, :size], users["penalty"][:, :size]
    has_learnt = users["updates"] > 0
    own = np.zeros(theta.shape)
    own[has_learnt] = (users["moment"][:, :size] - _times(gram, theta))[has_learnt] / penalty[has_learnt]
    own[has_learnt, size - hidden + 1 :] += start[has_learnt, 1:]
    return own, gram


def _record_types(layout: Fingerprint | None, shape: Shape, hidden: int) -> dict[str, np.dtype]:
    widths = {"f": shape.item_features, "c": shape.user_features, "h": hidden, "z": shape.item_features + hidden}
    types = {}
    for kind, words in (layout or _FIRST_LAYOUT).items():
        fields = re.findall(r"(\w+)(?:\[([\d,]+)\])?", words.format(**widths))
        shapes = [(name, tuple(int(side) for side in sides.split(",") if side)) for name, sides in fields]
        types[kind] = np.dtype([(name, np.float64, sides) for name, sides in shapes])
    return types


def _copy(target: np.ndarray | np.void, source: np.ndarray | np.void, names: set[str]) -> None:
    """Those of these fields that both have."""
    for name in names & {*(source.dtype.names or ())} & {*(target.dtype.names or ())}:
        target[name] = source[name]


def _beside_identity(matrix: np.ndarray, sizes: Sizes) -> np.ndarray:
    """A map of z that applies the matrix to the features, and leaves the hidden features as they are."""
    whole = np.zeros((sizes.user_side, sizes.item_features + sizes.hidden))
    whole[: sizes.summary, : sizes.item_features] = matrix
    whole[sizes.summary : sizes.summary + sizes.hidden, sizes.item_features :] = np.eye(sizes.hidden)
    return whole


def _block(matrices: np.ndarray, places: np.ndarray) -> np.ndarray:
    return matrices[:, places][:, :, places]


def _padded(rows: np.ndarray, side: int) -> np.ndarray:
    return np.pad(rows, ((0, 0), (0, side - rows.shape[1])))


def _padded_square(matrices: np.ndarray, side: int) -> np.ndarray:
    more = (0, side - matrices.shape[1])
    return np.pad(matrices, ((0, 0), more, more))


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each matrix times its vector. BLAS would round by the size of the batch."""
    return np.asarray((matrices * vectors[:, np.newaxis, :]).sum(axis=2))
