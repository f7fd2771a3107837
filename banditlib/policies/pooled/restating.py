"""Expressing what was learnt in the bases of another encoding. docs/reference/pooled.md gives the method.

Some visits, or all items, are described in both. Regressions between the two then say what the old weights are in the
new terms, and what the old rewards tell of the new weights. Of a feature that they lacked, they tell nothing.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from banditlib.compiled.tiles import as_square, as_tiles, first_row
from banditlib.core.carrying import Carry, Revision
from banditlib.core.encoding import Side
from banditlib.policies.base import Model, UserRestater
from banditlib.policies.pooled import bases
from banditlib.policies.pooled import penalties as kinds
from banditlib.policies.pooled.sizes import KNOTS, Sizes

_RIDGE = 1e-5  # For each row. It only settles the directions that no row has.
_FITTED_ITEMS = 4_096
_ITEMS_AT_ONCE = 256
_GUESSES = 32
_ROUNDING = 1e-6
_MOST_ITEM_VALUES = 2**24
# That the old features mattered little says nothing of a new one.
_KINDS_BY_SIDE: dict[Side, list[int]] = {
    "user": [kinds.LINEAR, kinds.REST],
    "item": [kinds.USER_OBSERVED, kinds.SHARED_ITEM, kinds.SHARED_PAIR, kinds.SHARED_REST],
    "candidate": [kinds.OFFER, kinds.OFFER_PAIR, kinds.OFFER_USER],
}


class Map(NamedTuple):
    """Each has a row for each old feature, and a column for each new one."""

    of_weights: np.ndarray  # new weights = old weights · this
    of_sums: np.ndarray  # The new features are about the old ones · this.

    @classmethod
    def between(cls, old: np.ndarray, new: np.ndarray) -> "Map":
        """The two describe the same rows."""
        return cls(_regression(new, old).T, _regression(old, new))

    @classmethod
    def identity(cls, old: int, new: int) -> "Map":
        return cls(np.eye(old, new), np.eye(old, new))

    def corner(self, old: int, new: int) -> "Map":
        return Map(self.of_weights[:old, :new], self.of_sums[:old, :new])


class Separate(NamedTuple):
    """Weights that each have their own sums."""

    weights: np.ndarray
    gram: np.ndarray

    @classmethod
    def of(cls, gram: np.ndarray, moment: np.ndarray, penalty: np.ndarray | float) -> "Separate":
        return cls(moment / (gram + penalty), gram)

    def by_rows(self, by: Map) -> "Separate":
        return Separate(by.of_weights.T @ self.weights, np.square(by.of_sums.T) @ self.gram)

    def carried(self, carry: Carry) -> "Separate":
        weights = carry.picked(self.weights) / np.where(carry.factor, carry.factor, 1.0)
        return Separate(weights, carry.picked(self.gram) * carry.factor**2)

    def sums(self, penalty: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        return self.gram, self.weights * (self.gram + penalty)


def restate(revision: Revision, old: Model, new: Model, before: Sizes, after: Sizes) -> UserRestater:
    kinds.assign_kinds(new.shared, after.hidden)
    for side in filter(revision.gains, _KINDS_BY_SIDE):
        kinds.guess_again(new.shared, _KINDS_BY_SIDE[side])
    of_items = _refit_items(revision, old, new, before, after)
    of_context = _refit_context(revision, old, new, before, after)
    new.shared["fitted"] = 1.0
    _restate_shared(revision, old, new, before, after, of_context)

    carry = revision.forward("candidate")
    penalty = old.shared["penalty"]
    if before.offers:
        sums = old.shared["offer_gram"], old.shared["offer_moment"]
        offers = Separate.of(*sums, _offer_penalties(penalty, before)).carried(carry)
        shift = offers.weights[0] @ carry.offset  # What every offer now adds, and the items must give up.
        new.items["moment"] -= shift * first_row(new.items["gram"], after.item_side)
        offers = offers.by_rows(of_context.corner(before.offer_rows, after.offer_rows))
        new.shared["offer_gram"], new.shared["offer_moment"] = offers.sums(_offer_penalties(penalty, after))
    return _Users(
        _of_z(of_items, before, after) if revision.changes("item") else None, carry, penalty[kinds.OFFER_USER]
    )


def _offer_penalties(penalty: np.ndarray, sizes: Sizes) -> np.ndarray:
    return penalty[[kinds.OFFER] + [kinds.OFFER_PAIR] * (sizes.offer_rows - 1), np.newaxis]


def _refit_items(revision: Revision, old: Model, new: Model, before: Sizes, after: Sizes) -> Map:
    if not len(new.items) or (old.shared["fitted"] and not revision.changes("item")):
        return Map.identity(before.summary, after.summary)
    some = slice(None, None, -(-len(new.items) // _FITTED_ITEMS))
    bases.fit_item_basis(new.shared, after, new.items["features"][some])
    new.items["summary_shift"] = 0.0
    bases.summarise_items(new.shared, new.items)
    return Map.between(old.items["summary"][some], new.items["summary"][some])


def _refit_context(revision: Revision, old: Model, new: Model, before: Sizes, after: Sizes) -> Map:
    """It restates the items' own weights, and returns the map of 1 and the components."""
    linear = 1 + before.context_components, 1 + after.context_components
    if not len(revision.contexts) or not after.context:
        return Map.identity(*linear)
    contexts = revision.contexts.astype(np.float64)
    bases.fit_context_basis(new.shared, after, contexts)
    old_contexts = revision.back("user").applied(contexts)
    old_u, old_d = bases.describe_visits(old.shared, before, old_contexts)
    u, d = bases.describe_visits(new.shared, after, contexts)
    known = revision.forward("user").applied(old_contexts)
    _, known_d = bases.describe_visits(new.shared, after, known)

    to_u = _regression(old_u, _expected_u(new.shared, after, known, contexts))
    of_details = _regression(np.hstack([u, d]), old_d).T
    # An item's details are as certain as before, as far as the old features decide them.
    certainty = known_d.var(axis=0) / max(np.square(old_d).mean(axis=0).sum(), 1e-9)
    played = np.flatnonzero(old.items["updates"] > 0)
    for rows in np.array_split(played, len(played) // _ITEMS_AT_ONCE + 1):
        items = old.items[rows]
        details = Separate.of(items["detail_gram"], items["detail_moment"], _detail_penalties(old.shared, before))
        on_u, on_d = np.hsplit(details.weights @ of_details, [after.item_side])
        gram = to_u.T @ as_square(items["gram"], before.item_side) @ to_u
        new.items["gram"][rows] = as_tiles(gram)
        new.items["moment"][rows] = items["moment"] @ to_u + np.einsum("nij,nj->ni", gram, on_u)
        details = Separate(on_d, np.outer(details.gram.sum(axis=1), certainty))
        sums = details.sums(_detail_penalties(old.shared, after))
        new.items["detail_gram"][rows], new.items["detail_moment"][rows] = sums
    return Map.between(old_u[:, : linear[0]], u[:, : linear[1]])


def _expected_u(shared: np.void, sizes: Sizes, known: np.ndarray, contexts: np.ndarray) -> np.ndarray:
    """Of visits of which only a part is `known`.

    All get the same guesses at the rest. With each one's own, chance would make the old rewards seem to tell of it.
    """
    lacking = np.flatnonzero(np.abs(contexts - known).max(axis=0) > _ROUNDING)
    likely = contexts.copy()
    likely[:, lacking] = known @ _regression(known, contexts[:, lacking])
    surprises = (contexts - likely)[:: -(-len(contexts) // (_GUESSES if len(lacking) else 1))]
    guesses = (likely + surprise for surprise in surprises - surprises.mean(axis=0))
    return np.asarray(sum(bases.describe_visits(shared, sizes, guess)[0] for guess in guesses) / len(surprises))


def _detail_penalties(shared: np.void, sizes: Sizes) -> np.ndarray:
    curves = sizes.curves * KNOTS
    return np.repeat(shared["penalty"][[kinds.REST, kinds.CURVE]], [sizes.details - curves, curves])


def _restate_shared(revision: Revision, old: Model, new: Model, before: Sizes, after: Sizes, of_context: Map) -> None:
    rows = 1 + before.context_components
    if revision.changes("item"):
        matrix, rest = _shared_from_items(old, new, before, after)
    else:
        penalty = old.shared["penalty"][old.shared["weight_kinds"].astype(int)]
        whole, size = Separate.of(old.shared["gram"], old.shared["moment"], penalty), rows * before.summary
        matrix = Separate(*(part[:size].reshape(rows, -1) for part in whole))
        rest = Separate(*(part[size:] for part in whole))
    whole = Separate(*map(np.append, matrix.by_rows(of_context), rest))
    # A weight that is carried over keeps its sums, and so is shrunk less if its penalty is guessed again.
    penalty = (new if revision.changes("item") else old).shared["penalty"]
    new.shared["gram"], new.shared["moment"] = whole.sums(penalty[new.shared["weight_kinds"].astype(int)])
    new.shared["merged_at"] = -1.0


def _shared_from_items(old: Model, new: Model, before: Sizes, after: Sizes) -> tuple[Separate, Separate]:
    """The matrix and the rest that best explain the items' own weights, so a new column is known at once."""
    from sklearn.linear_model import Ridge  # It takes a second to import.

    rows = 1 + before.context_components
    most = _MOST_ITEM_VALUES // (after.summary + after.item_rest + before.item_side**2)
    played = np.argsort(-old.items["updates"], kind="stable")[: min(most, np.count_nonzero(old.items["updates"]))]
    items, described = old.items[played], new.items[played]
    inverse, held = as_square(items["inverse"], before.item_side)[:, :rows], items["penalty"][:, :rows]
    # What each item tells of the prior mean of each of its weights.
    precisions = (held * (1.0 - held * np.einsum("nii->ni", inverse[:, :, :rows]))).clip(min=1e-9)
    means = held * np.einsum("nij,nj->ni", inverse, items["moment"][:, : before.item_side]) / precisions

    centred = (described["features"] - new.shared["item_mean"])[:, : after.item_rest]
    full_width = np.hstack([described["summary"], described["feature_scale"][:, np.newaxis] * centred])
    first_kinds = [kinds.PLAIN] + [kinds.SHARED_ITEM] * after.item_components + [kinds.SHARED_REST] * after.item_rest
    later_kinds = [kinds.SHARED_CONTEXT] + [kinds.SHARED_PAIR] * after.item_components
    weights, gram = np.zeros((2, rows, full_width.shape[1]))
    for row in range(rows if len(played) else 0):
        features, own_kinds = (described["summary"], later_kinds) if row else (full_width, first_kinds)
        spreads = new.shared["penalty"][own_kinds] ** -0.5
        ridge = Ridge(fit_intercept=False).fit(features * spreads, means[:, row], precisions[:, row])
        weights[row, : len(spreads)] = ridge.coef_ * spreads
        gram[row, : len(spreads)] = precisions[:, row] @ np.square(features)
    matrix = Separate(weights[:, : after.summary], gram[:, : after.summary])
    return matrix, Separate(weights[0, after.summary :], gram[0, after.summary :])


def _of_z(of_items: Map, before: Sizes, after: Sizes) -> Map:
    """Of a user's weights. Those on the hidden features stay as they are."""
    whole = Map(*np.zeros((2, before.user_side, after.user_side)))
    for matrix, part in zip(whole, of_items, strict=True):
        matrix[: before.summary, : after.summary] = part
        matrix[before.summary :, after.summary :][: after.hidden, : after.hidden] = np.eye(after.hidden)
    return whole


@dataclass(frozen=True)
class _Users:
    """BLAS is avoided, since its rounding would depend on which users are taken together."""

    of_z: Map | None
    of_offers: Carry
    offer_penalty: float

    def __call__(self, old: np.ndarray, new: np.ndarray) -> None:
        new["fresh_until"] = 0.0  # They are solved from their histories when they next come.
        if new["offer_gram"].size:
            offers = Separate.of(old["offer_gram"], old["offer_moment"], self.offer_penalty).carried(self.of_offers)
            new["offer_gram"], new["offer_moment"] = offers.sums(self.offer_penalty)
        if self.of_z is None:
            return
        of_weights, of_sums = self.of_z
        for name in ("deviation", "taught"):
            new[name] = np.einsum("...i,ij->...j", old[name], of_weights)
        summaries = old["shared_weights"].shape[1], new["shared_weights"].shape[1]
        new["shared_weights"] = np.einsum("ni,ij->nj", old["shared_weights"], self.of_z.corner(*summaries).of_weights)
        new["moment"] = np.einsum("ni,ij->nj", old["moment"], of_sums)
        half = np.einsum("nij,jk->nik", as_square(old["gram"], len(of_sums)), of_sums)
        new["gram"] = as_tiles(np.einsum("il,nik->nlk", of_sums, half))


def _regression(given: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The matrix B for which given · B is nearest to `wanted`."""
    rows, columns = given.shape
    ridge = _RIDGE * rows * np.eye(min(rows, columns))
    if columns <= rows:
        return np.linalg.solve(given.T @ given + ridge, given.T @ wanted)
    return np.asarray(given.T @ np.linalg.solve(given @ given.T + ridge, wanted))
